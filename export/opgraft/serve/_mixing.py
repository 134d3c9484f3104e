"""Whether a model's nodes are known to mix its rows.

A trial can miss that they do. Boxes need not overlap, or reach the limit on their number.
"""

import re
from collections.abc import Mapping, Sequence

import onnx

from .._errors import UnavailableError
from .._native import Op
from .._onnx.model import graphs, interface, our_domains, subgraphs
from .._registry import built_in_parts
from ..runtime._placement import descriptor

Dims = Sequence[onnx.TensorShapeProto.Dimension]


def _mentions(dim: onnx.TensorShapeProto.Dimension, names: set[str]) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", dim.dim_param) for name in names)


def _why_off_the_first_axis(node: onnx.NodeProto, dims: Mapping[str, Dims], batch: set[str]) -> str:
    shapes = [shape for name in node.input if len(shape := dims.get(name, ())) > 1]
    if not shapes:
        return f"the file does not say which axis of {node.op_type} holds the rows"
    first, second = (any(_mentions(shape[axis], batch) for shape in shapes) for axis in (0, 1))
    if second or not first:
        return f"{node.op_type} makes rows compete, as it gets them all in one list"
    return ""


def _made_of_shapes(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on no input's values."""
    found = {"", *(each.name for each in graph.initializer)} - {each.name for each in graph.input}
    for node in graph.node:
        if node.op_type in ("Shape", "Size") or (
            found.issuperset(node.input) and not subgraphs(node)
        ):
            found.update(node.output)
    return found


def _reads_fixed_images(
    op: Op, node: onnx.NodeProto, graph: onnx.GraphProto, dims: Mapping[str, Dims]
) -> bool:
    """Whether the data have no say in which image each box reads, so that a trial shows it."""
    numbered = {op: name for part in built_in_parts("rows") for op, name in part.NUMBERED.items()}
    inputs = (
        name for i, name in enumerate(node.input) if op.input(i).name == numbered.get(op.name)
    )
    makers = {name: each for each in graph.node for name in each.output}

    def width(name: str) -> int:
        return dims[name][-1].dim_value if dims.get(name) else 0

    maker = makers.get(boxes := next(inputs, ""))
    while maker and maker.op_type in ("Reshape", "Flatten", "Cast", "Identity"):
        maker = makers.get(maker.input[0])
    return bool(
        boxes
        and maker
        and maker.op_type == "Concat"
        and 0 < width(maker.input[0]) < width(maker.output[0]) == width(boxes)
        and maker.input[0] in _made_of_shapes(graph)
    )


def why_rows_mix(model: onnx.ModelProto) -> str:
    batch = {str(info.shape[0]) for info in interface(model)[0] if info.shape}
    domains = our_domains(model)
    for graph in graphs(model.graph):
        values = [*graph.input, *graph.value_info, *graph.output]
        dims = {value.name: value.type.tensor_type.shape.dim for value in values}
        for node in graph.node:
            if node.op_type == "NonMaxSuppression":
                return "NonMaxSuppression makes rows compete for places in one list"
            if node.domain not in domains:
                continue
            try:
                op = descriptor(model, node)
            except UnavailableError as error:
                return f"nothing says whether {node.op_type} mixes rows: {error}"
            if op.rows == "mixed":
                if not _reads_fixed_images(op, node, graph, dims):
                    return f"{node.op_type} mixes rows"
            elif op.rows != "separate" and (reason := _why_off_the_first_axis(node, dims, batch)):
                return reason
    return ""


def counts_in(model: onnx.ModelProto) -> set[str]:
    """The tensors that say how much of a padded result is used."""
    found: set[str] = set()
    domains = our_domains(model)
    for node in model.graph.node:
        if node.domain in domains:
            outputs = zip(node.output, descriptor(model, node).outputs, strict=False)
            found.update(name for name, arg in outputs if arg.is_count)
        elif node.op_type in ("Identity", "Cast") and node.input[0] in found:
            found.update(node.output)
    return found
