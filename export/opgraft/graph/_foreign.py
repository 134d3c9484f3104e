"""How each of mmcv's and mmdeploy's nodes is written as ours."""

from collections.abc import Callable

import numpy as np

from ._bodies._text import FLOAT, INT32, INT64, LARGEST, Value
from ._replacement import Replacement

# mmcv before 1.3.12 wrote no domain.
DOMAINS = ("mmcv", "mmdeploy", "")


def _bias(new: Replacement, given: Value | None, weight: Value) -> Value:
    return given or new.op("CastLike", new.op("Expand", 0.0, new.op.shape(weight.size(0))), weight)


def _masked_conv2d(new: Replacement) -> list[Value]:
    features, mask, weight = new.required("features", "a mask", "a weight")
    inputs = [
        features,
        (mask.to(FLOAT) > 0.0).to(INT32),
        weight,
        _bias(new, new.optional(3), weight),
    ]
    pads = new.numbers("padding", 0, 2) * 2
    return new.ours("masked_conv2d", inputs, new.numbers("stride", 1, 2), pads, [1, 1], 1, 0)


def _sync_batch_norm(new: Replacement) -> list[Value]:
    """mmcv writes this node in training mode. A deployed model wants the running statistics."""
    input, mean, var = new.required("an input", "running statistics", "running statistics")
    affine = [
        new.optional(index) or new.op("Expand", absent, new.op("Shape", mean))
        for index, absent in ((3, 1.0), (4, 0.0))
    ]
    parameters = [each.to(FLOAT) for each in (mean, var, *affine)]
    return new.ours("batch_norm", [input, *parameters], new.number("eps", 1e-5), 0, 0, 0)


def _deformable(new: Replacement, inputs: list[Value]) -> list[Value]:
    if np.size(new.attrs.get("padding", 0)) == 4:  # mmdeploy's spelling
        top, bottom, left, right = new.numbers("padding", 0, 4)
    else:
        top, left, bottom, right = new.numbers("padding", 0, 2) * 2
    return new.ours(
        "deform_conv2d",
        inputs,
        new.numbers("stride", 1, 2),
        [top, left, bottom, right],
        new.numbers("dilation", 1, 2),
        new.number("groups", 1),
        0,
        new.number("deform_groups", new.number("deformable_groups", 1)),
    )


def _deform_conv2d(new: Replacement) -> list[Value]:
    input, offset, weight = new.required("an input", "an offset", "a weight")
    ones = new.op("Expand", 1.0, new.op("Shape", offset) / [1, 2, 1, 1])
    return _deformable(new, [input, offset.to(FLOAT), weight, ones, _bias(new, None, weight)])


def _modulated_deform_conv2d(new: Replacement) -> list[Value]:
    input, offset, mask, weight = new.required("an input", "an offset", "a mask", "a weight")
    bias = _bias(new, new.optional(4), weight)
    return _deformable(new, [input, offset.to(FLOAT), weight, mask.to(FLOAT), bias])


def _ms_deform_attn(new: Replacement) -> list[Value]:
    value, *rest = new.required("a value", "shapes", "starts", "locations", "weights")
    typed = [each.to(dtype) for each, dtype in zip(rest, (INT64, INT64, FLOAT, FLOAT), strict=True)]
    return new.ours("ms_deform_attn", [value, *typed])


def _suppress(new: Replacement, inputs: list[Value], slots: int) -> Value:
    """The old nodes keep scores above their threshold, and ours those at or above."""
    least = np.nextafter(np.float32(new.number("score_threshold", 0.0)), np.float32(np.inf))
    return new.ours("nms_rotated_padded", inputs, new.number("iou_threshold", 0.0), least, slots)[0]


def _nms_rotated(new: Replacement) -> list[Value]:
    """Gives rows of (image, class, box). Each class of each image is suppressed as an image."""
    op = new.op
    boxes, scores = (each.to(FLOAT) for each in new.required("boxes", "scores"))
    batch, classes, count = (scores.size(axis) for axis in range(3))
    copies = op("Expand", boxes.unsqueeze(1), op.shape(batch, classes, count, 5))
    flat = batch * classes, count
    inputs = [copies.reshape(*flat, 5), scores.reshape(*flat), op("Expand", 0, op.shape(*flat))]
    indices = _suppress(new, inputs, -1).reshape(batch, classes, count)
    places = op("Transpose", op("NonZero", indices >= 0))
    kept = op("GatherND", indices, places).unsqueeze(1)
    return [op("Concat", op("Slice", places, [0], [2], [1]), kept, axis=1)]


def _batched_rotated_nms(new: Replacement) -> list[Value]:
    """Gives keep_topk detections and their labels, padded with zeros and with -1."""
    op = new.op
    given, by_box = new.required("boxes", "scores")
    if new.number("clip_boxes", 0) or (slots := new.number("keep_topk", 0)) < 1:
        raise new.refuse("it needs clip_boxes = 0 and a positive keep_topk")
    scores = op("Transpose", by_box.to(FLOAT), perm=[0, 2, 1])
    batch, classes, count = (scores.size(axis) for axis in range(3))
    boxes = op("Transpose", op("Reshape", given.to(FLOAT), [0, 0, -1, 5]), perm=[0, 2, 1, 3])
    boxes = op("Expand", boxes, op.shape(batch, classes, count, 5))
    if (topk := new.number("topk", 0)) > 0:
        count = op("Min", count, topk)
        scores, best = op.node("TopK", [scores, op.shape(count)], {}, 2)
        boxes = op("GatherElements", boxes, op("Expand", best.unsqueeze(3), [1, 1, 1, 5]), axis=2)
    labels = op("Expand", classes.range().unsqueeze(1), op.shape(batch, classes, count))
    scores = op(
        "Where", op("Equal", labels, new.number("background_label_id", -1)), -LARGEST, scores
    )
    flat = batch, classes * count
    boxes, scores, labels = boxes.reshape(*flat, 5), scores.reshape(*flat), labels.reshape(*flat)

    rows = _suppress(new, [boxes, scores, labels], slots) + 1  # of tables that start with padding
    table = op("Pad", op("Concat", boxes, scores.unsqueeze(2), axis=2), [0, 1, 0, 0, 0, 0])
    detections = op("GatherElements", table, op("Expand", rows.unsqueeze(2), [1, 1, 6]), axis=1)
    chosen = op("GatherElements", op("Pad", labels + 1, [0, 1, 0, 0]), rows, axis=1) - 1
    return [op("CastLike", detections, given), chosen.to(INT32)]


# Each gives the values of the old node's outputs.
CONVERTERS: dict[str, Callable[[Replacement], list[Value]]] = {
    "MMCVMaskedConv2d": _masked_conv2d,
    "MMCVSyncBatchNorm": _sync_batch_norm,
    "MMCVDeformConv2d": _deform_conv2d,
    "MMCVModulatedDeformConv2d": _modulated_deform_conv2d,
    "MMCVMultiScaleDeformableAttention": _ms_deform_attn,
    "NMSRotated": _nms_rotated,
    "TRTBatchedRotatedNMS": _batched_rotated_nms,
}
