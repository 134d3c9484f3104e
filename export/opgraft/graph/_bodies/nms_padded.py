from ._boxes import aligned, aligned_iou
from ._suppression import suppression

BODY = suppression(aligned, aligned_iou)
