"""Whether a model's NMS keeps each row's boxes to that row.

A trial can miss that it does not: its boxes need not overlap, or reach the limit on their number.
"""

import re

import onnx

from ..runtime._model import graphs, interface

_OURS = "OpgraftNms"  # and its rotated form


def _mentions(dim: onnx.TensorShapeProto.Dimension, names: set[str]) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", dim.dim_param) for name in names)


def why_boxes_compete(model: onnx.ModelProto) -> str:
    """Our node suppresses within each entry of its first axis, so the rows must lie along that."""
    batch = {str(info.shape[0]) for info in interface(model)[0] if info.shape}
    for graph in graphs(model.graph):
        values = [*graph.input, *graph.value_info, *graph.output]
        dims = {value.name: value.type.tensor_type.shape.dim for value in values}
        for node in graph.node:
            if node.op_type == "NonMaxSuppression":
                return "NonMaxSuppression makes rows compete for places in one list"
            if not node.op_type.startswith(_OURS):
                continue
            scores = dims.get(node.input[1]) or dims.get(node.input[0])
            if not scores:
                return f"the file does not say which axis of {node.op_type} holds the rows"
            if not _mentions(scores[0], batch) or _mentions(scores[1], batch):
                return f"{node.op_type} makes rows compete, as it gets their boxes in one list"
    return ""


def counts_of_boxes(model: onnx.ModelProto) -> set[str]:
    """The tensors that say how many boxes NMS kept."""
    found: set[str] = set()
    for node in model.graph.node:
        if node.op_type.startswith(_OURS):
            found.update(node.output[1:])
        elif node.op_type in ("Identity", "Cast") and node.input[0] in found:
            found.update(node.output)
    return found
