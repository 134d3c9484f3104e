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
    """Lowers the scores of overlapping boxes instead of removing them. The signature is mmcv's.

    The scores get no gradient, and it cannot be exported.

    Args:
        boxes: [N, 4], as (x1, y1, x2, y2).
        scores: [N].
        iou_threshold: The IoU from which the "naive" and "linear" methods lower a score.
        sigma: The width of the "gaussian" method.
        min_score: A box whose score falls below this is dropped.
        method: "naive" sets a score to 0, "linear" multiplies it by `1 - IoU`, and "gaussian" by
            `exp(-IoU ** 2 / sigma)`.
        offset: 0, or 1 if a box's width is `x2 - x1 + 1`.

    Returns:
        The remaining boxes as (x1, y1, x2, y2, lowered score), in the order in which they were
        taken, and their indices.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5]])
        >>> kept, indices = ops.soft_nms(boxes, torch.tensor([0.9, 0.8]))
        >>> kept[:, 4]
        tensor([0.9000, 0.4000])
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
