"""Respells a symmetric INT8 model for ONNX Runtime's CPU provider, with the same results.

That provider fuses a layer with its QuantizeLinear nodes best in unsigned integers, and would leave
each ReLU in floating point, between two more conversions.
"""

import functools
import platform
from collections import Counter
from pathlib import Path

import onnx
from onnx import TensorProto, helper, numpy_helper

from .._onnx.model import all_nodes

_LEAST_OPSET = 12  # for a Clip of integers
_CONSTANTS = {"unsigned/0": 0, "unsigned/127": 127, "unsigned/128": 128}
_ZERO, _LARGEST, _MIDDLE = _CONSTANTS


@functools.cache
def sums_overflow() -> bool:
    """The provider's fastest INT8 kernels add in 16 bits on an x86 processor without VNNI."""
    return platform.machine() == "x86_64" and "vnni" not in Path("/proc/cpuinfo").read_text()


def _uses(model: onnx.ModelProto) -> Counter[str]:
    """How often each tensor is read, by a node or as an output."""
    uses = Counter(name for node in all_nodes(model) for name in node.input)
    uses.update(value.name for value in model.graph.output)
    return uses


class _Pairs:
    """The pairs of a QuantizeLinear and a DequantizeLinear, with one scale and no offset."""

    def __init__(self, graph: onnx.GraphProto, uses: Counter[str]) -> None:
        self._scalars = {
            tensor.name: (tensor.data_type, numpy_helper.to_array(tensor).item())
            for tensor in graph.initializer
            if not tensor.dims and not tensor.external_data
        }
        firsts = {n.output[0]: n for n in graph.node if self._is(n, "QuantizeLinear")}
        self.by_result = {
            node.output[0]: (first, node)
            for node in graph.node
            if self._is(node, "DequantizeLinear")
            and (first := firsts.get(node.input[0]))
            and uses[node.input[0]] == 1
            and self.scale(first) == self.scale(node)
        }

    def _is(self, node: onnx.NodeProto, op_type: str) -> bool:
        return (
            (node.domain, node.op_type, len(node.input)) == ("", op_type, 3)
            and node.input[1] in self._scalars
            and self._scalars.get(node.input[2]) == (TensorProto.INT8, 0)
        )

    def scale(self, node: onnx.NodeProto) -> float:
        return float(self._scalars[node.input[1]][1])


def respell_for_cpu(model: onnx.ModelProto) -> None:
    """In place."""
    if (
        max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        < _LEAST_OPSET
    ):
        return
    graph = model.graph
    uses = _uses(model)
    pairs, clipped = _Pairs(graph, uses), {}
    for first, second in pairs.by_result.values():
        first.input[2] = second.input[2] = _MIDDLE
    for node in graph.node:
        pair = pairs.by_result.get(node.input[0]) if node.op_type == "Relu" else None
        if pair and uses[node.input[0]] == 1:
            # With no offset, quantising is the ReLU. The second node then only keeps the limit.
            first, second = pair
            first.input[2], step, integers = _ZERO, first.input[1], second.output[0]
            clipped[node.output[0]] = integers, pairs.scale(first)
            second.CopyFrom(helper.make_node("Clip", [first.output[0], "", _LARGEST], [integers]))
            node.CopyFrom(
                helper.make_node("DequantizeLinear", [integers, step, _ZERO], node.output)
            )
    for first, second in pairs.by_result.values():
        integers, scale = clipped.get(first.input[0], ("", 0))
        if second.op_type == "DequantizeLinear" and scale == pairs.scale(first):
            second.input[0], second.input[2] = integers, _ZERO  # they are on this grid already
    retyped = {first.output[0] for first, _ in pairs.by_result.values()}
    retyped |= {integers for integers, _ in clipped.values()}
    declared = [value for value in graph.value_info if value.name not in retyped]
    del graph.value_info[:]
    graph.value_info.extend(declared)
    graph.initializer.extend(
        helper.make_tensor(name, TensorProto.UINT8, [], [number])
        for name, number in _CONSTANTS.items()
    )
    _drop_unread(model)


def _drop_unread(model: onnx.ModelProto) -> None:
    """ONNX Runtime would still run them."""
    graph = model.graph
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        read = _uses(model)
        for index, node in reversed(list(enumerate(graph.node))):
            if node.op_type == op_type and node.output[0] not in read:
                del graph.node[index]
