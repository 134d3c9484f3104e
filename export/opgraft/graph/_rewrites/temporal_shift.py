"""Channels moved along time by slices, concatenation or padding become one TIN shift.

Each node that only moves a clip's frames and channels about is run on a small table that says where
each (frame, channel) came from. The table of the last such node then proves what the whole does.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ._graph import Graph, ancestors, arguments, aten, is_tensor, kind, same, sizes, users, value

NAME = "temporal shift"

_MAX_TABLE = 1 << 20
_COPIES = {aten.clone, aten.alias, aten.contiguous, aten.detach, aten.lift_fresh_copy}
_PICKS = {aten.slice, aten.narrow, aten.select, aten.split, aten.split_with_sizes, aten.chunk}
_JOINS = {aten.cat, aten.concat, aten.slice_scatter, aten.select_scatter, aten.copy}
_PADS = {aten.pad, aten.constant_pad_nd}
_FILLS = {
    aten.full: "fill_value",
    aten.full_like: "fill_value",
    aten.new_full: "fill_value",
    aten.fill: "value",
}


@dataclass(frozen=True)
class _Moved:
    """`table` holds 1 + frame * C + channel of `clip`, or 0. Untracked axes have size 1."""

    clip: Node
    table: Any  # or a list of tables, after a split
    tracked: tuple[bool, ...]


def _whole(clip: Node) -> _Moved | None:
    shape: Any = value(clip).shape if is_tensor(clip) and value(clip).is_floating_point() else ()
    if len(shape) < 3 or not all(type(size) is int for size in shape[1:3]):
        return None
    if not 0 < (count := shape[1] * shape[2]) <= _MAX_TABLE:
        return None
    table = torch.arange(1, count + 1).view(1, *shape[1:3], *[1] * (len(shape) - 3))
    return _Moved(clip, table, tuple(axis in (1, 2) for axis in range(len(shape))))


def _passed_whole(node: Node, args: dict[str, Any]) -> Node | None:
    """What a copy gives back, or an empty pad, or a slice or assignment of a whole axis."""
    if kind(node) == aten.slice_scatter:
        return args["src"] if same(value(args["src"]).shape, value(node).shape) else None
    if kind(node) in _PADS:
        return args["self"] if all(amount == 0 for amount in args["pad"]) else None
    if kind(node) == aten.slice:
        return args["self"] if same(value(args["self"]).shape, value(node).shape) else None
    return (
        args["src"] if kind(node) == aten.copy else args["self"] if kind(node) in _COPIES else None
    )


class _Tracer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.moved: dict[Node, _Moved] = {}
        self.zeros: set[Node] = set()

    def _is_zeros(self, node: Node) -> bool:
        """Also x - x and x * 0, which older code writes for zeros."""
        what, inputs = kind(node), [each for each in node.all_input_nodes if is_tensor(each)]
        if what in _FILLS:
            fill = arguments(node)[_FILLS[what]]
            return self.graph.is_constant(fill) and bool(self.graph.constant(fill) == 0)
        if what == aten.copy:
            source = node.args[1]
            known = self.graph.is_constant(source) and not self.graph.constant(source).any()
            return known or source in self.zeros
        if what in _COPIES | _PICKS | _JOINS or node.target is operator.getitem:
            return bool(inputs or node.all_input_nodes) and self.zeros.issuperset(
                inputs or node.all_input_nodes
            )
        if what == aten.sub:
            return node.args[0] is node.args[1] and arguments(node)["alpha"] == 1
        return what in (aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero) or (
            what == aten.mul and bool(node.args[1] == 0)
        )

    def _zeros_table(self, node: Node, tracked: tuple[bool, ...]) -> Tensor | None:
        shape = [
            size if kept else 1 for size, kept in zip(value(node).shape, tracked, strict=False)
        ]
        return torch.zeros(shape, dtype=torch.long) if all(type(s) is int for s in shape) else None

    def _step(self, node: Node) -> _Moved | None:
        what = kind(node)
        if node.target is operator.getitem and (split := self.moved.get(node.all_input_nodes[0])):
            return _Moved(split.clip, split.table[node.args[1]], split.tracked)
        if what not in _COPIES | _PICKS | _JOINS | _PADS | {aten.roll}:
            return None
        args = arguments(node)
        if part := _passed_whole(node, args):
            moved = None if part in self.zeros else self.moved.get(part) or _whole(part)
            return moved if same(value(part).shape, value(node).shape) else None
        inputs = [
            each for each in node.all_input_nodes if each not in self.zeros and is_tensor(each)
        ]
        known = {each: moved for each in inputs if (moved := self.moved.get(each) or _whole(each))}
        if len(known) < len(inputs) or len({each.clip for each in known.values()}) != 1:
            return None
        lead = known[inputs[0]]
        tracked = lead.tracked
        if what == aten.select_scatter and args["self"] not in known:
            axis = args["dim"] % (len(tracked) + 1)
            tracked = (*tracked[:axis], True, *tracked[axis:])
        if what in _PADS:
            if args.get("mode", "constant") != "constant" or args["value"]:
                return None
            axes = [-1 - i // 2 for i, amount in enumerate(args["pad"]) if amount != 0]
        else:
            axes = args["dims"] if what == aten.roll else [args["dim"]]
        if not axes or not all(tracked[axis] for axis in axes):
            return None
        without = tuple(kept for axis, kept in enumerate(tracked) if axis != axes[0] % len(tracked))
        tables = {}
        for each in node.all_input_nodes:
            if each in self.zeros:
                tables[each] = self._zeros_table(
                    each, tracked if value(each).dim() == len(tracked) else without
                )
            else:
                tables[each] = moved.table if (moved := known.get(each)) else None
            if tables[each] is None:
                return None
        table_args, table_kwargs = map_arg((node.args, node.kwargs), tables.get)
        table = node.target(*table_args, **table_kwargs)  # type: ignore[operator]
        return _Moved(lead.clip, table, without if what == aten.select else tracked)

    def trace(self, node: Node) -> None:
        if self._is_zeros(node):
            self.zeros.add(node)
        elif (moved := self._step(node)) and (
            not is_tensor(node) or value(node).dtype == value(moved.clip).dtype
        ):
            self.moved[node] = moved


def _shifts(table: Tensor) -> list[int] | None:
    """The shift of each channel, if the [T, C] table is just that, with zeros outside the clip."""
    frames, channels = table.shape
    t = torch.arange(frames)[:, None]
    shift = torch.where(table > 0, t - (table - 1) // channels, -frames).amax(0)
    source = t - shift
    expected = torch.where(
        (source >= 0) & (source < frames), source * channels + torch.arange(channels) + 1, 0
    )
    return shift.tolist() if torch.equal(table, expected) else None


def _replace(graph: Graph, node: Node, clip: Node, shifts: list[int]) -> None:
    size = math.gcd(len(shifts), *(c for c in range(1, len(shifts)) if shifts[c] != shifts[c - 1]))
    table = torch.tensor([shifts[::size]], dtype=torch.int32, device=value(clip).device)
    emit = graph.builder(node)
    shape = sizes(emit, clip)
    planes = (
        emit(aten.flatten.using_ints, clip, 3)
        if len(shape) > 3
        else emit(aten.unsqueeze.default, clip, 3)
    )
    each = emit(aten.expand.default, graph.add_constant(node, "shift", table), [shape[0], -1])
    moved = emit(torch.ops.opgraft.tin_shift.default, planes, each)
    graph.replace(
        node, emit(aten.reshape.default, moved, shape), f"one TIN shift by {shifts[::size]}"
    )


def apply(graph: Graph) -> None:
    tracer = _Tracer(graph)
    for node in graph.nodes():
        tracer.trace(node)
    inside = tracer.moved.keys() | tracer.zeros
    # From the last, so that a clip which is itself a result is still in the graph.
    for node, moved in reversed(tracer.moved.items()):
        whole = _whole(moved.clip)
        if inside.issuperset(users(node)) or not is_tensor(node) or whole is None:
            continue
        if moved.tracked != whole.tracked or not same(value(node).shape, value(moved.clip).shape):
            continue
        table, start = (each.table.view(each.table.shape[1:3]) for each in (moved, whole))
        frames = (table - 1) // table.shape[1]
        if not ((table > 0) & (frames != (start - 1) // table.shape[1])).any():
            continue  # no frame moves
        region = ancestors(node, inside.__contains__)
        if (shifts := _shifts(table)) is None:
            graph.miss(node, "frames wrap around or repeat, or channels change places")
        elif any(
            user not in region and user not in tracer.zeros
            for each in region - tracer.zeros - {node}
            for user in users(each)
        ):
            graph.miss(node, "an intermediate result has a second user")
        else:
            _replace(graph, node, moved.clip, shifts)
