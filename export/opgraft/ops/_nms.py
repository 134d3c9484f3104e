import math

import torch
from torch import Tensor

from ._arguments import as_reals
from ._binding import define

_BY_WIDTH = {4: define("nms_padded"), 5: define("nms_rotated_padded")}


def nms_padded(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int,
    *,
    labels: Tensor | None = None,
    score_threshold: float = -math.inf,
) -> tuple[Tensor, Tensor]:
    """Non-maximum suppression with results of a fixed size, so that nothing waits for the device.

    `boxes` is [N, 4] as (x1, y1, x2, y2), or [N, 5] as for `nms_rotated`. Gives `max_output` int64
    indices by falling score, padded with -1, and their count. A `max_output` of -1 stands for N.
    Boxes suppress only those with their label, and scores below `score_threshold` are dropped.
    With a batch axis on every input, each result has one too.
    """
    if boxes.dim() not in (2, 3) or int(boxes.shape[-1]) not in _BY_WIDTH:
        raise ValueError(
            "nms_padded: expected boxes of shape [N, 4 or 5] or [B, N, 4 or 5], "
            f"got {list(boxes.shape)}"
        )
    if labels is not None and labels.dtype != torch.int32:
        labels = labels.long()
    tensors = [boxes, *as_reals(boxes, scores), labels]
    if single := boxes.dim() == 2:
        tensors = [None if tensor is None else tensor.unsqueeze(0) for tensor in tensors]
    suppress = _BY_WIDTH[int(boxes.shape[-1])]
    indices, count = suppress(*tensors, float(iou_threshold), float(score_threshold), max_output)
    return (indices[0], count[0]) if single else (indices, count)


def _require_boxes(name: str, boxes: Tensor, width: int) -> None:
    if boxes.dim() != 2 or boxes.shape[1] != width:
        raise ValueError(f"{name}: expected boxes of shape [N, {width}], got {list(boxes.shape)}")


def _kept(boxes: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None) -> Tensor:
    indices, count = nms_padded(boxes, scores, iou_threshold, -1, labels=labels)
    # In a graph this is NonZero, which is how TensorRT takes a size that depends on data.
    return indices[indices >= 0] if torch.compiler.is_compiling() else indices[: int(count)]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices of the kept boxes, by falling score and then rising index, as in torchvision."""
    _require_boxes("nms", boxes, 4)
    return _kept(boxes, scores, iou_threshold, None)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` in which a box suppresses only those with its number in `idxs`."""
    _require_boxes("batched_nms", boxes, 4)
    return _kept(boxes, scores, iou_threshold, idxs)


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    clockwise: bool = True,
) -> tuple[Tensor, Tensor]:
    """Gives the kept boxes with their scores, [K, 6], and their indices, as in mmcv.

    `dets` is [N, 5], as (cx, cy, w, h, radians). A box suppresses only those with its label.
    """
    _require_boxes("nms_rotated", dets, 5)
    boxes = dets if clockwise else torch.cat([dets[:, :4], -dets[:, 4:]], 1)
    kept = _kept(boxes, scores, iou_threshold, labels)
    return torch.cat([dets[kept], scores[kept].unsqueeze(1)], 1), kept
