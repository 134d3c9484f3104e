"""mmdeploy's rotated nodes, as ours."""

import numpy as np
from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from ...graph._replacement import Replacement
from .._scripts import INT32, LARGEST, count_to, dim, real


def _suppress(new: Replacement, inputs: list[str], slots: int) -> str:
    """The old nodes keep scores above their threshold, and ours those at or above."""
    least = np.nextafter(np.float32(new.number("score_threshold", 0.0)), np.float32(np.inf))
    return new.ours(
        "nms_rotated_padded",
        *inputs,
        iou_threshold=new.number("iou_threshold", 0.0),
        score_threshold=least,
        max_output=slots,
    )[0]


@script()
def _each_class_as_an_image(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    copies = op.Expand(op.Unsqueeze(real(boxes), [1]), op.Concat(op.Shape(scores), [5], axis=0))
    flat = op.Concat(dim(scores, 0) * dim(scores, 1), dim(scores, 2), axis=0)
    return (
        op.Reshape(copies, op.Concat(flat, [5], axis=0), allowzero=1),
        op.Reshape(real(scores), flat, allowzero=1),
        op.Expand(0, flat),
    )


@script()
def _as_triples(kept: Tensor, scores: Tensor) -> Tensor:
    indices = op.Reshape(kept, op.Shape(scores), allowzero=1)
    places = op.Transpose(op.NonZero(indices >= 0))
    boxes = op.Unsqueeze(op.GatherND(indices, places), [1])
    return op.Concat(op.Slice(places, [0], [2], [1]), boxes, axis=1)


def _nms_rotated(new: Replacement) -> list[str]:
    """Gives rows of (image, class, box)."""
    boxes, scores = new.required("boxes", "scores")
    kept = _suppress(new, new.results(_each_class_as_an_image, boxes, scores), -1)
    return new.results(_as_triples, kept, scores)


@script()
def _by_class(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """[B, C, N, 5] and [B, C, N], whether or not the classes share their boxes."""
    ranked = op.Transpose(real(scores), perm=[0, 2, 1])
    shared = op.Transpose(op.Reshape(real(boxes), [0, 0, -1, 5]), perm=[0, 2, 1, 3])
    return op.Expand(shared, op.Concat(op.Shape(ranked), [5], axis=0)), ranked


@script()
def _best_of_each_class(boxes: Tensor, scores: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    best, places = op.TopK(scores, op.Min(dim(scores, 2), topk))
    chosen = op.GatherElements(boxes, op.Expand(op.Unsqueeze(places, [3]), [1, 1, 1, 5]), axis=2)
    return chosen, best


@script()
def _labelled(boxes: Tensor, scores: Tensor, background: int) -> tuple[Tensor, Tensor, Tensor]:
    labels = op.Expand(op.Unsqueeze(count_to(dim(scores, 1)), [1]), op.Shape(scores))
    flat = op.Concat(dim(scores, 0), dim(scores, 1) * dim(scores, 2), axis=0)
    return (
        op.Reshape(boxes, op.Concat(flat, [5], axis=0), allowzero=1),
        op.Reshape(op.Where(labels == background, -LARGEST, scores), flat, allowzero=1),
        op.Reshape(labels, flat, allowzero=1),
    )


@script()
def _detections(
    boxes: Tensor, scores: Tensor, labels: Tensor, kept: Tensor, like: Tensor
) -> tuple[Tensor, Tensor]:
    rows = kept + 1  # of tables that start with padding
    table = op.Pad(op.Concat(boxes, op.Unsqueeze(scores, [2]), axis=2), [0, 1, 0, 0, 0, 0])
    found = op.GatherElements(table, op.Expand(op.Unsqueeze(rows, [2]), [1, 1, 6]), axis=1)
    chosen = op.GatherElements(op.Pad(labels + 1, [0, 1, 0, 0]), rows, axis=1) - 1
    return op.CastLike(found, like), op.Cast(chosen, to=INT32)


def _batched_rotated_nms(new: Replacement) -> list[str]:
    """Gives keep_topk detections and their labels, padded with zeros and with -1."""
    boxes, scores = new.required("boxes", "scores")
    if new.number("clip_boxes", 0) or (slots := new.number("keep_topk", 0)) < 1:
        raise new.refuse("it needs clip_boxes = 0 and a positive keep_topk")
    candidates = new.results(_by_class, boxes, scores)
    if (topk := new.number("topk", 0)) > 0:
        candidates = new.results(_best_of_each_class, *candidates, topk=topk)
    inputs = new.results(_labelled, *candidates, background=new.number("background_label_id", -1))
    return new.results(_detections, *inputs, _suppress(new, inputs, slots), boxes)


CONVERTERS = {"NMSRotated": _nms_rotated, "TRTBatchedRotatedNMS": _batched_rotated_nms}
