import torch
from torch import Tensor

from ..._torch.arguments import as_reals
from ..._torch.binding import define
from ..._torch.fx import fx_leaf

_suppress = define(__name__, "soft_nms")


@fx_leaf
def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
) -> tuple[Tensor, Tensor]:
    """Lowers the scores of overlapping boxes, and does not remove them. The signature is mmcv's.

    Gives the boxes that stay at or above `min_score`, as (x1, y1, x2, y2, lowered score), and their
    indices, in the order in which they were taken. `method` is "naive", "linear" or "gaussian".
    The scores get no gradient, and it cannot be exported.
    """
    indices, decayed = _suppress(
        boxes.detach(),
        *as_reals(boxes, scores.detach()),
        iou_threshold=iou_threshold,
        sigma=sigma,
        min_score=min_score,
        method=method,
        offset=offset,
    )
    kept = indices >= 0
    indices = indices[kept]
    return torch.cat([boxes[indices], decayed[kept, None].to(boxes.dtype)], 1), indices
