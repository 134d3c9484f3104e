from ._boxes import rotated, rotated_iou
from ._suppression import suppression

BODY = suppression(rotated, rotated_iou)
