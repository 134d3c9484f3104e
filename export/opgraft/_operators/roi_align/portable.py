"""Pools a pyramid level by level for a portable file, as one level's body needs no Loop."""

from collections.abc import Sequence

from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from ..._core.registry import operator_named
from ..._matching.onnx.graph import OnnxGraph
from ..._matching.rules import rule
from .._scripts import real
from .body import _choose_level, _column

_SHARED = ("output_height", "output_width", "sampling_ratio", "aligned", "mode", "channels_last")


@script()
def _levels_and_boxes(
    boxes: Tensor, spatial_scales: Sequence[float], finest_scale: float, box_scale: float
) -> tuple[Tensor, Tensor]:
    """[K, 1] and [K, 5]. The boxes are grown about their centres."""
    area = (_column(boxes, 3) - _column(boxes, 1)) * (_column(boxes, 4) - _column(boxes, 2))
    level, _ = _choose_level(area, spatial_scales, finest_scale)
    image, low, high = op.Split(real(boxes), [1, 2, 2], axis=1)
    more = (high - low) * (real(box_scale) - 1.0) / 2.0
    return op.Squeeze(level, [2]), op.Concat(image, low - more, high + more, axis=1)


@rule("pyramid")
def level_by_level(graph: OnnxGraph) -> None:
    for node in graph.nodes(*operator_named("pyramid_roi_align").node_types):
        attrs = {name: attr.value for name, attr in node.attributes.items()}
        if attrs["mode"]:  # ONNX has no such maximum
            continue
        with graph.attempt(node):
            new, (given, *levels) = graph.builder(node), list(filter(None, node.inputs))
            if attrs["channels_last"] == 2:  # which a single level does not take
                levels = [new.op("Transpose", each, perm=[0, 3, 1, 2]) for each in levels]
                attrs["channels_last"] = 0
            choice = {n: attrs[n] for n in ("spatial_scales", "finest_scale", "box_scale")}
            level, boxes = new.results(_levels_and_boxes, given, **choice)
            pooled = given
            for number, scale in enumerate(attrs["spatial_scales"]):
                is_own, shared = new.op("Equal", level, number), {n: attrs[n] for n in _SHARED}
                own = new.op("Where", is_own, boxes, 0.0)  # the others then cost little
                (found,) = new.ours("roi_align", levels[number], own, spatial_scale=scale, **shared)
                where = new.op("Unsqueeze", is_own, [2, 3])
                pooled = new.op("Where", where, found, pooled) if number else found
            graph.replace(node, pooled, "a RoI align for each level")
