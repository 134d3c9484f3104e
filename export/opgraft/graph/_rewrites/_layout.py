"""Follows named axes through reshapes, transposes and cuts, for every shape at once."""

import math
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from ._nodes import RESHAPES, arguments, aten, kind, same, value

MOVES = RESHAPES | {aten.transpose, aten.permute, aten.movedim, aten.moveaxis, aten.swapaxes}


class Axis(NamedTuple):
    name: str
    size: Any


class Cut(NamedTuple):
    source: Node
    dim: int
    start: Any
    length: Any


# From the axes of the dimension that is cut to those that are left of it, or None.
Narrow = Callable[[list[Axis], Cut], list[Axis] | None]


def axes(**sizes: Any) -> list[Axis]:
    """In row-major order. An axis that is always 1 long has no place in it."""
    return [Axis(name, size) for name, size in sizes.items() if not same([size], [1])]


def names(order: Sequence[Axis] | None) -> list[str] | None:
    return None if order is None else [axis.name for axis in order]


def grouped(order: Sequence[Axis], node: Node) -> list[list[Axis]] | None:
    """The axes that make up each of the node's dimensions, unless a dimension splits one."""
    groups: list[list[Axis]] = []
    left = list(order)
    for size in value(node).shape:
        groups.append([])
        while not same([math.prod(axis.size for axis in groups[-1])], [size]):
            if not left:
                return None
            groups[-1].append(left.pop(0))
    return None if left else groups


def cut_of(node: Node) -> Cut | None:
    if node.target is getitem and kind(node.args[0]) in (
        aten.split,
        aten.split_with_sizes,
        aten.chunk,
        aten.unbind,
    ):
        whole, index = cast(tuple[Any, int], node.args)
        source, dim = whole.args[0], arguments(whole)["dim"]
        lengths = [1 if kind(whole) == aten.unbind else piece.shape[dim] for piece in value(whole)]
        return Cut(source, dim, sum(lengths[:index]), lengths[index])
    if kind(node) in (aten.select, aten.slice, aten.narrow):
        source, dim, start, *rest = arguments(node).values()
        start = value(start) if isinstance(start, Node) else start or 0
        if kind(node) == aten.slice and rest[1] != 1:
            return None
        start = start + value(source).shape[dim] if type(start) is int and start < 0 else start
        return Cut(source, dim, start, 1 if kind(node) == aten.select else value(node).shape[dim])
    return None


def source_of(node: Node) -> Node | None:
    """What the node only rearranges, or is a piece of."""
    if kind(node) in MOVES:
        return node.all_input_nodes[0]
    return cut.source if (cut := cut_of(node)) else None


def _permutation(node: Node) -> Sequence[int]:
    """Found by running the node on an empty tensor whose sizes number its dimensions."""
    rank = value(node).dim()
    probe = torch.empty(list(range(2, rank + 2)), device="meta")
    return [size - 2 for size in node.target(probe, *node.args[1:], **node.kwargs).shape]  # type: ignore[operator]


def step(order: list[Axis] | None, node: Node, narrow: Narrow | None = None) -> list[Axis] | None:
    """The order in `node`, from that in its source. Pointwise nodes keep it."""
    if order is None or (source := source_of(node)) is None or kind(node) in RESHAPES:
        return order
    if (groups := grouped(order, source)) is None:
        return None
    if (cut := cut_of(node)) is None:
        groups = [groups[dim] for dim in _permutation(node)]
    elif not same([cut.length], [value(source).shape[cut.dim]]):
        if narrow is None or (left := narrow(groups[cut.dim], cut)) is None:
            return None
        groups[cut.dim] = left
    return [axis for group in groups for axis in group]
