"""Tensors whose values the model's code spells out.

A parameter or a buffer that happens to hold 0 or 1 is not among them.
"""

from typing import Any

import torch
from torch.fx import Node

from ._graph import Graph
from ._nodes import arguments, aten, is_tensor, kind, value

_ZEROS = {aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero}
_ONES = {aten.ones, aten.ones_like, aten.new_ones}
_FILLS = {
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full), "fill_value"),
    aten.fill: "value",
    aten.scalar_tensor: "s",
}
_WIDE = {torch.int32, torch.int64, torch.float32, torch.float64}
_WRITTEN_OUT = "c_lifted_tensor"  # torch's name for a tensor that `forward` makes from numbers
_LONGEST_COUNT = 1 << 16


def filled_with(graph: Graph, node: Any) -> float | None:
    """The number in every element, for a factory or a `torch.tensor(...)` in the code."""
    what = kind(node)
    if what in _ZEROS | _ONES:
        return int(what in _ONES)
    if what in _FILLS:
        fill = arguments(node)[_FILLS[what]]
        fill = filled_with(graph, fill) if isinstance(fill, Node) else fill
        # Every dtype holds 0 and 1. Another number may be rounded or wrapped on its way in.
        is_exact = isinstance(fill, int | float) and (
            fill in (0, 1)
            or (value(node).dtype in _WIDE and abs(fill) <= 1 << 24 and fill % 1 == 0)
        )
        return fill if is_exact else None
    if node.op == "placeholder" and node.name.startswith(_WRITTEN_OUT) and graph.is_constant(node):
        values = graph.constant(node).flatten()
        return values[0].item() if len(values) and (values == values[0]).all() else None
    if what in (aten.clone, aten.lift_fresh_copy, aten.detach, aten.alias):
        return filled_with(graph, node.args[0])
    return None


def _is_table(graph: Graph, node: Node) -> bool:
    is_fixed = is_tensor(node) and graph.is_constant(node) and not graph.is_learned(node)
    return node.op == "placeholder" and is_fixed and 1 < value(node).numel() <= _LONGEST_COUNT


def counting_numbers(graph: Graph, node: Node) -> tuple[int, int] | None:
    """The start and the step of an `arange`, or of a stored table such as the frames' numbers."""
    if kind(node) == aten.arange:
        args = arguments(node)
        start, step = args.get("start", 0), args.get("step", 1)
    elif _is_table(graph, node):
        values = graph.constant(node).flatten()
        if values.dtype not in _WIDE | {torch.float16, torch.bfloat16}:
            return None
        steps = values.double().diff()
        start, step = values[0].item(), steps[0].item()
        if step == 0 or not (steps == step).all():
            return None
    else:
        return None
    if all(isinstance(each, int | float) and float(each).is_integer() for each in (start, step)):
        return int(start), int(step)
    return None
