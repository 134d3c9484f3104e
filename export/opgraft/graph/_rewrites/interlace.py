"""ResNetTIN's two shifts, blend, gate and concatenation become one interlace.

A shift by a computed amount has too many spellings to list. So the nodes that depend on a floored
offset are run on test values, for every whole offset in and beyond the clip, and must give exactly
what our operator gives. Those values are small multiples of 1/4, which every dtype holds exactly.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ... import ops
from ._graph import (
    CASTS,
    FACTORIES,
    RESHAPES,
    Graph,
    ancestors,
    aten,
    escapes,
    is_tensor,
    kind,
    same,
    sizes,
    users,
    value,
)

NAME = "interlace"

_MOVES = (
    RESHAPES
    | CASTS
    | {
        *(
            aten.slice,
            aten.narrow,
            aten.select,
            aten.split,
            aten.split_with_sizes,
            aten.chunk,
            aten.cat,
        ),
        *(
            aten.expand,
            aten.expand_as,
            aten.repeat,
            aten.repeat_interleave,
            aten.tile,
            aten.permute,
        ),
        *(aten.transpose, aten.pad, aten.constant_pad_nd, aten.copy, aten.slice_scatter),
    }
)
_SHIFTS = {aten.gather, aten.index, aten.take_along_dim, torch.ops.opgraft.tin_shift}
_ALLOWED = (
    _MOVES
    | _SHIFTS
    | {
        *(aten.floor, aten.add, aten.sub, aten.rsub, aten.mul, aten.neg, aten.lerp, aten.where),
        *(
            aten.clamp,
            aten.clip,
            aten.masked_fill,
            aten.remainder,
            aten.lt,
            aten.le,
            aten.gt,
            aten.ge,
        ),
        *(
            aten.eq,
            aten.bitwise_and,
            aten.bitwise_or,
            aten.bitwise_not,
            aten.logical_and,
            aten.logical_not,
        ),
        *(aten.__and__, aten.__or__),
    }
)
_MAX_NODES = 200  # in one block
_FAR = 64  # beyond the clip, and still exact in bfloat16 without a fraction


def _hint(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint)


def _shape(node: Node) -> list[int]:
    return [_hint(size) for size in value(node).shape]


def _carriers(node: Node, data: set[Node]) -> list[Node]:
    """The inputs whose values the node reads, and that depend on the model's inputs."""
    shape_only = kind(node) in (aten.view_as, aten.reshape_as, aten.expand_as, aten.type_as)
    return [each for each in node.all_input_nodes[: 1 if shape_only else None] if each in data]


def _trail(node: Node, data: set[Node]) -> list[Node]:
    """`node`, then what it is a rearrangement of, and so on back."""
    trail = [node]
    while (kind(node) in _MOVES or node.target is operator.getitem) and len(
        sources := _carriers(node, data)
    ) == 1:
        trail.append(node := sources[0])
    return [each for each in trail if is_tensor(each)]


@dataclass
class _Guess:
    """That `result` is the interlace of the leading `channels` of `total` in `clip`."""

    result: Node
    twin: Node  # an earlier node of the same shape: the result's own sizes would keep it alive
    clip: Node
    offset: Node
    gate: Node | None
    gate_source: Node | None
    frames: int
    groups: int
    total: int
    channels: int


def _run(graph: Graph, node: Node, known: dict[Node, Any]) -> Any:
    """Raises KeyError if the node depends on anything but `known`, constants and sizes."""
    if node not in known:
        if isinstance(value(node), torch.SymInt):
            known[node] = _hint(value(node))
        elif graph.is_constant(node):
            known[node] = graph.constant(node)
        elif kind(node) in _ALLOWED | FACTORIES or node.target is operator.getitem:
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: _run(graph, each, known))
            known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return known[node]


def _holds(graph: Graph, guess: _Guess) -> bool:
    generator = torch.Generator().manual_seed(0)

    def like(node: Node, values: Tensor) -> Tensor:
        return values.to(value(node).device, value(node).dtype).view(_shape(node))

    def drawn(node: Node, low: int, high: int) -> Tensor:
        return like(
            node, torch.randint(low, high, _shape(node), generator=generator, dtype=torch.int8)
        )

    known = {guess.clip: drawn(guess.clip, 1, 8)}
    if guess.gate_source:
        known[guess.gate_source] = drawn(guess.gate_source, 1, 4)
    wholes = torch.arange(-guess.frames - 1, guess.frames + 1)
    offsets = torch.cat([wholes + (wholes % 3 + 1) / 4, torch.tensor([0.0, 1, -_FAR, _FAR])])
    offsets = offsets[torch.randperm(len(offsets), generator=generator)]
    clips, count = _shape(guess.offset)[0], math.prod(_shape(guess.offset))
    for start in range(0, len(offsets), count):
        offset = like(guess.offset, offsets[torch.arange(start, start + count) % len(offsets)])
        values = known | {guess.offset: offset}
        try:
            got = _run(graph, guess.result, values)
            x = known[guess.clip].view(clips, guess.frames, guess.total, -1)
            gate = (
                values[guess.gate] if guess.gate else x.new_ones(clips, guess.frames, guess.groups)
            )
            gate = gate.reshape(clips, guess.frames, guess.groups, -1)[..., 0]
            want = ops.temporal_interlace(x, offset.view(clips, -1), gate, channels=guess.channels)
        except (
            KeyError,
            RuntimeError,
            IndexError,
            ValueError,
        ):  # another input, or another function
            return False
        if not torch.equal(got.flatten(), want.flatten()):
            return False
    return True


def _replace(graph: Graph, guess: _Guess) -> None:
    emit = graph.builder(guess.result)
    clips = sizes(emit, guess.offset)[0]
    lead = [clips, guess.frames]
    x = emit(aten.reshape.default, guess.clip, [*lead, guess.total, -1])
    offset = emit(aten.reshape.default, guess.offset, [clips, guess.groups])
    if guess.gate:
        gates = emit(aten.reshape.default, guess.gate, [*lead, guess.groups, -1])
        gate = emit(aten.select.int, gates, 3, 0)
    else:
        gate = emit(aten.new_ones.default, offset, [*lead, guess.groups])
    offset, gate = (
        each
        if value(each).dtype == torch.float32
        else emit(aten._to_copy.default, each, dtype=torch.float32)
        for each in (offset, gate)
    )
    mixed = emit(torch.ops.opgraft.temporal_interlace.default, x, offset, gate, guess.channels)
    new = emit(aten.reshape.default, mixed, sizes(emit, guess.twin))
    if value(guess.result).dtype != value(new).dtype:
        new = emit(aten._to_copy.default, new, dtype=value(guess.result).dtype)
    graph.replace(guess.result, new, f"one interlace of {guess.groups} groups")


def _dependants(offset: Node, order: dict[Node, int]) -> list[Node]:
    found, pending = {offset}, [offset]
    while pending and len(found) < _MAX_NODES:
        fresh = [user for user in users(pending.pop()) if user not in found and user in order]
        fresh = [user for user in fresh if kind(user) in _ALLOWED and is_tensor(user)]
        found.update(fresh)
        pending += fresh
    return sorted(found - {offset}, key=order.__getitem__)


def _guesses(offset: Node, block: list[Node], shift: Node, data: set[Node]) -> Iterator[_Guess]:
    """From the latest result back, so that the most is fused."""
    inside = {offset, *block}
    trail = _trail(shift.all_input_nodes[0], data)
    frames, groups = value(shift).shape[1], math.prod(value(offset).shape[1:])
    if type(frames) is not int or type(groups) is not int:
        return
    for result in reversed(block[block.index(shift) :]):
        region = ancestors(result, inside.__contains__)
        twins = [each for each in trail if same(value(each).shape, value(result).shape)]
        sides = {side for node in region - {offset} for side in _carriers(node, data)} - inside
        gates = [side for side in sides if _trail(side, data)[-1] is not trail[-1]]
        if shift not in region or not twins or len(gates) > 1:
            continue
        # The clip is the twin before any reshape. A slice after it picks the leading channels.
        at = trail.index(twins[-1])
        while kind(trail[at]) in RESHAPES and at + 1 < len(trail):
            at += 1
        total = channels = groups
        for part, whole in itertools.pairwise(trail[: at + 1]):
            if math.prod(_shape(part)) < math.prod(_shape(whole)) and kind(part) not in RESHAPES:
                pairs = zip(value(part).shape, value(whole).shape, strict=False)
                channels, total = next((a, b) for a, b in pairs if not same([a], [b]))
        if type(total) is int and type(channels) is int:
            gate = gates[0] if gates else None
            source = gate and _trail(gate, data)[-1]
            yield _Guess(
                result, twins[0], trail[at], offset, gate, source, frames, groups, total, channels
            )


def apply(graph: Graph) -> None:
    nodes = graph.nodes()
    order = {node: index for index, node in enumerate(nodes)}
    data = {each for node in nodes for each in node.all_input_nodes if each.op == "placeholder"}
    for node in nodes:
        if kind(node) not in FACTORIES and not data.isdisjoint(node.all_input_nodes):
            data.add(node)
        if isinstance(value(node), torch.SymInt):
            data.discard(node)
    data = {node for node in data if not graph.is_constant(node)}

    # From the last, so that a clip which is itself a result is still in the graph.
    for floor in (node for node in reversed(nodes) if kind(node) == aten.floor and node in data):
        offset = floor.all_input_nodes[0]
        while kind(offset) in RESHAPES and value(offset).dim() > 2:
            offset = offset.all_input_nodes[0]
        block = _dependants(offset, order) if value(offset).dim() >= 2 else []
        shifts = [n for n in block if kind(n) in _SHIFTS and n.all_input_nodes[0] not in block]
        if (
            len(shifts) != 2
            or value(shifts[0]).dim() < 3
            or value(shifts[0]).dtype == torch.float64
        ):
            continue
        guess = next(
            (g for g in _guesses(offset, block, shifts[0], data) if _holds(graph, g)), None
        )
        if guess is None:
            graph.miss(
                floor, "it is not a blend of two neighbouring frames with zeros outside the clip"
            )
        elif escapes(ancestors(guess.result, set(block).__contains__), guess.result):
            graph.miss(floor, "an intermediate result has a second user")
        else:
            _replace(graph, guess)
