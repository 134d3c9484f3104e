import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..._torch.arguments import as_reals
from ..._torch.binding import define
from ..._torch.fx import fx_leaf

_BY_WIDTH = {4: define(__name__, "multiclass_nms"), 5: define(__name__, "multiclass_nms_rotated")}


def _level_starts(sizes: Sequence[int], scores: Tensor) -> Tensor:
    *starts, total = [0, *accumulate(sizes)]
    if not starts or total != scores.shape[-2]:
        raise ValueError(
            f"multiclass_nms: expected level_sizes to add up to the {scores.shape[-2]} boxes, "
            f"got {list(sizes)}"
        )
    return torch.cat([scores.new_full((1,), start, dtype=torch.int64) for start in starts])


@fx_leaf
def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    *,
    score_threshold: float = -math.inf,
    top_k: int | None = None,
    top_k_per_class: bool = False,
    level_sizes: Sequence[int] | None = None,
    score_factors: Tensor | None = None,
    class_agnostic: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A detector's whole tail: the score threshold, top-k, NMS for each class, and the best few.

    `scores` is [B, N, C]. `boxes` is [B, N, 4] if the classes share them, or else [B, N, C, 4];
    rotated ones have 5 numbers, as for `nms_rotated`. The batch axis may be left out everywhere.

    Each class of each box that scores above `score_threshold` is a candidate. Only the best `top_k`
    go on: of each class with `top_k_per_class`, of each level with `level_sizes`, and otherwise of
    the image. Their scores are then multiplied by `score_factors`, which is [B, N].

    Gives the boxes, scores, labels and indices along N of `max_output` detections by falling
    score, and their count. Unused slots hold zeros, and -1 as the label and the index.
    """
    extra = boxes.dim() - scores.dim()
    if scores.dim() not in (2, 3) or extra not in (0, 1) or int(boxes.shape[-1]) not in _BY_WIDTH:
        raise ValueError(
            "multiclass_nms: expected scores of shape [B, N, C], and boxes of shape [B, N, 4 or 5] "
            f"or [B, N, C, 4 or 5], got {list(scores.shape)} and {list(boxes.shape)}"
        )
    if top_k is not None and top_k < 1:
        raise ValueError(f"multiclass_nms: expected top_k to be None or at least 1, got {top_k}")
    if top_k_per_class and level_sizes is not None:
        raise ValueError("multiclass_nms: expected top_k_per_class or level_sizes, got both")
    tensors = [boxes if extra else boxes.unsqueeze(-2), *as_reals(boxes, scores, score_factors)]
    if single := scores.dim() == 2:
        tensors = [None if tensor is None else tensor.unsqueeze(0) for tensor in tensors]
    results = _BY_WIDTH[int(boxes.shape[-1])](
        *tensors,
        None if level_sizes is None else _level_starts(level_sizes, scores),
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
        max_output=max_output,
        top_k=top_k or 0,
        top_k_per_class=top_k_per_class,
        class_agnostic=class_agnostic,
    )
    kept_boxes, kept_scores, labels, indices, count = (r[0] if single else r for r in results)
    return kept_boxes, kept_scores, labels, indices, count
