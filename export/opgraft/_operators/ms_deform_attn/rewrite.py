"""A weighted sum of `grid_sample` calls, one for each level, which is deformable attention."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node

from ...graph._rewrites._graph import Graph, Miss, require_dtype
from ...graph._rewrites._layout import (
    MOVES,
    Axis,
    Cut,
    Narrow,
    axes,
    grouped,
    names,
    source_of,
    step,
)
from ...graph._rewrites._nodes import (
    arguments,
    aten,
    is_tensor,
    kind,
    only_user,
    same,
    users,
    value,
)

NAME = "deformable attention"
ORDER = 5

_SAMPLERS = (aten.grid_sampler, aten.grid_sampler_2d)
_MAX_LISTED_LEVELS = 16  # as in op.h
_SETTINGS = {
    "interpolation_mode": "the sampling is not bilinear",
    "padding_mode": "the padding is not zeros",
    "align_corners": "it samples with align_corners=True",
}


@dataclass
class _Sum:
    total: Node
    weights: Node
    chain: list[Node]  # from the join of the levels to the product
    samplers: list[Node]


def _locations_of(grid: Node) -> Node | None:
    """The x of `2 * x - 1`."""
    shift = {aten.sub: 1, aten.add: -1}.get(kind(grid))
    if (
        shift
        and list(arguments(grid).values())[1:] == [shift, 1]
        and kind(grid.args[0]) == aten.mul
    ):
        source, factor = grid.all_input_nodes[0].args
        return source if factor == 2 and isinstance(source, Node) else None
    return None


def _history(node: Node, before: Callable[[Node], Node | None] = source_of) -> list[Node]:
    """The chain of rearrangements that ends in `node`, from its start."""
    chain = [node]
    while (source := before(chain[0])) is not None:
        chain.insert(0, source)
    return chain


def _origins(
    chain: list[Node], start: list[Axis], end: list[Axis], narrow: Narrow | None = None
) -> Iterator[int]:
    """The places in the chain at which the order `start` would lead to `end`."""
    for index, node in enumerate(chain):
        order = start if grouped(start, node) is not None else None
        for later in chain[index + 1 :]:
            order = step(order, later, narrow)
        if names(order) == names(end):
            yield index


def _find_sum(total: Node) -> _Sum | None:
    product: Any = total.args[0]
    if kind(product) != aten.mul or not all(map(is_tensor, product.args)):
        return None
    for samples, weights in (product.args, product.args[::-1]):
        chain = _history(samples, lambda node: source_of(node) if kind(node) in MOVES else None)
        parts: Any = (
            chain[0].args[0] if kind(chain[0]) in (aten.stack, aten.cat, aten.concat) else chain[:1]
        )
        if all(kind(part) in _SAMPLERS and value(part).dim() == 4 for part in parts):
            return _Sum(total, weights, [*chain, product], list(parts))
    return None


def _find_points(samplers: list[Node]) -> tuple[list[Any], dict[str, Any]]:
    """Gives each level's number of points, and the axes that a head's samples lie along.

    Those are l and p where the numbers are equal, and otherwise k, which runs through all levels.
    """
    shapes = [value(sampler).shape for sampler in samplers]
    if not all(same(shape[:3], shapes[0][:3]) for shape in shapes):
        raise Miss("its levels differ in their numbers of heads, channels or queries")
    if any(type(size) is int and size == 0 for shape in shapes for size in shape):
        raise Miss("its samples are empty")
    points = [shape[3] for shape in shapes]
    if same(points, points[:1] * len(points)):
        return points, {"l": len(points), "p": points[0]}
    if any(type(count) is not int for count in points):
        raise Miss("its levels have different numbers of points, which are not static")
    if len(points) > _MAX_LISTED_LEVELS:
        raise Miss(f"it has over {_MAX_LISTED_LEVELS} levels, with different numbers of points")
    return points, {"k": sum(points)}


def _sample_axes(n: dict[str, Any]) -> str:
    return "k" if "k" in n else "lp"


def _described(n: dict[str, Any]) -> str:
    return ", ".join(_sample_axes(n).upper())


def _find_locations(
    samplers: list[Node], points: list[Any], samples: dict[str, Any]
) -> tuple[Node, bool, dict[str, Any]]:
    """Gives the tensor, whether it runs from 0 to 1, and the size of each axis."""
    _, channels, queries, _ = value(samplers[0]).shape
    found: list[dict[Node, tuple[bool, dict[str, Any]]]] = []
    for level, sampler in enumerate(samplers):

        def narrow(cut_axes: list[Axis], cut: Cut, level: int = level) -> list[Axis] | None:
            if names(cut_axes) == ["k"]:
                own = same([cut.start, cut.length], [sum(points[:level]), points[level]])
                return axes(p=points[level]) if own else None
            inner = math.prod(axis.size for axis in cut_axes[1:])
            one_level = names(cut_axes[:1]) == ["l"] and same(
                [cut.start, cut.length], [level * inner, inner]
            )
            return cut_axes[1:] if one_level else None

        chain = _history(
            arguments(sampler)["grid"], lambda node: source_of(node) or _locations_of(node)
        )
        found.append({})
        for index, node in enumerate(chain):
            rescaled = sum(_locations_of(later) is not None for later in chain[index + 1 :])
            if value(node).dim() < 5 or rescaled > 1:
                continue
            b, m = value(node).shape[0], value(node).shape[2]
            start = axes(b=b, q=queries, m=m, **samples, xy=2)
            end = axes(b=b, m=m, q=queries, p=points[level], xy=2)
            if 0 in _origins(chain[index:], start, end, narrow):
                sizes = {"b": b, "q": queries, "m": m, "d": channels} | samples
                found[-1][node] = bool(rescaled), sizes
    for node, (rescaled, sizes) in found[0].items():
        if all(node in each and each[node][0] == rescaled for each in found):
            return node, rescaled, sizes
    shape = f"[B, Q, heads, {_described(samples)}, 2]"
    raise Miss(f"its grids are not the levels of one {shape} tensor, in order")


def _find_value(samplers: list[Node], n: dict[str, Any]) -> Node:
    shapes = [value(sampler.all_input_nodes[0]).shape[2:] for sampler in samplers]
    starts = [0, *accumulate(h * w for h, w in shapes)]
    found = []
    for sampler, (h, w), first in zip(samplers, shapes, starts, strict=False):

        def narrow(cut_axes: list[Axis], cut: Cut, place: Any = (first, h, w)) -> list[Axis] | None:
            first, h, w = place
            one_level = names(cut_axes) == ["s"] and same([cut.start, cut.length], [first, h * w])
            return axes(h=h, w=w) if one_level else None

        pixels = {"s": starts[-1]} if len(samplers) > 1 else {"h": h, "w": w}
        start, end = (
            axes(b=n["b"], **pixels, m=n["m"], d=n["d"]),
            axes(b=n["b"], m=n["m"], d=n["d"], h=h, w=w),
        )
        chain = _history(sampler.all_input_nodes[0])
        found.append([chain[index] for index in _origins(chain, start, end, narrow)])
    for node in found[0]:
        if all(node in each for each in found):
            return node
    raise Miss("its images are not the levels of one [B, S, heads, D] tensor, in order")


def _find_weights(found: _Sum, n: dict[str, Any]) -> tuple[Node, list[Axis]]:
    """Also gives the order of the sum's axes."""

    def pick(letters: str) -> list[Axis]:
        return axes(**{letter: n[letter] for letter in letters})

    join, product, dims = found.chain[0], found.chain[-1], ["bm", "d", "q", "p"]
    if "k" in n:  # only a join along the points takes parts that differ in their number
        dims[-1] = "k"
    elif kind(join) not in _SAMPLERS:
        dims.insert(arguments(join)["dim"] % value(join).dim(), "l")
    order: list[Axis] | None = pick("".join(dims))
    for node in found.chain[1:-1]:
        order = step(order, node)
    groups = grouped(order, found.chain[-2]) if order is not None else None
    if groups is None or not same(value(product).shape, value(found.chain[-2]).shape):
        raise Miss("the samples are rearranged or repeated before they are weighted")
    summed = [dim % len(groups) for dim in arguments(found.total).get("dim") or range(len(groups))]
    left = [axis for dim, group in enumerate(groups) if dim not in summed for axis in group]
    if sorted(names(left) or ()) != sorted(names(pick("bqmd")) or ()):
        raise Miss("the sum is not over levels and points")

    shared = [[axis for axis in group if axis.name != "d"] for group in groups]
    wanted = [math.prod(axis.size for axis in group) for group in shared]
    given = [1] * (len(wanted) - value(found.weights).dim()) + list(value(found.weights).shape)
    chain, flat = _history(found.weights), [axis for group in shared for axis in group]
    for index in (
        _origins(chain, pick("bqm" + _sample_axes(n)), flat) if same(given, wanted) else ()
    ):
        return chain[index], left
    raise Miss(f"its weights do not come from one [B, Q, heads, {_described(n)}] tensor")


def _levels(graph: Graph, found: _Sum, result: Node) -> tuple[list[Node], Any]:
    """spatial_shapes and level_start_index, and the number of pixels in all levels."""
    emit = graph.builder(result, found.total)
    shapes = [list(value(sampler.all_input_nodes[0]).shape[2:]) for sampler in found.samplers]
    device = value(found.total).device
    if all(type(size) is int for shape in shapes for size in shape):
        *starts, pixels = [0, *accumulate(h * w for h, w in shapes)]
        return [
            graph.add_constant(found.total, role, torch.tensor(numbers, device=device))
            for role, numbers in (("spatial_shapes", shapes), ("level_start_index", starts))
        ], pixels
    given = [graph.size(size, result) for shape in shapes for size in shape]
    first: list[Any] = [0]
    for h, w in zip(given[::2], given[1::2], strict=True):
        first.append(emit(operator.add, first[-1], emit(operator.mul, h, w)))
    flat, start_index = (
        emit(
            aten.cat.default,
            [
                emit(aten.full.default, [1], each, dtype=torch.int64, device=device)
                for each in numbers
            ],
        )
        for numbers in (given, first[:-1])
    )
    return [emit(aten.reshape.default, flat, [len(shapes), 2]), start_index], first[-1]


def _replace(graph: Graph, found: _Sum) -> None:
    for sampler in found.samplers:
        for name, reason in _SETTINGS.items():
            if arguments(sampler)[name]:
                raise Miss(reason)
    if any(len(users(node)) > 1 for node in [*found.samplers, *found.chain]):
        raise Miss("the samples have a second user")
    points, sample_sizes = _find_points(found.samplers)
    locations, rescaled, n = _find_locations(found.samplers, points, sample_sizes)
    values = _find_value(found.samplers, n)
    weights, order = _find_weights(found, n)
    if len({value(node).dtype for node in (values, locations, weights, found.total)}) > 1:
        raise Miss("its values, locations and weights differ in dtype")
    require_dtype(values)

    # The model's own way back to [B, Q, heads * D] is replaced too, where it has one.
    result, ours = found.total, names(axes(**{letter: n[letter] for letter in "bqmd"}))
    later: Node | None = result
    moved: list[Axis] | None = order
    while names(order) != ours and later and kind(later := only_user(later)) in MOVES:
        if later and names(moved := step(moved, later)) == ours and moved is not None:
            result, order = later, moved
    emit = graph.builder(result, found.total)

    def shaped(node: Node, *shape: Any) -> Node:
        return emit(aten.reshape.default, node, [graph.size(size, result) for size in shape])

    if not rescaled:
        if value(locations).dtype != torch.float32:  # adding 1 in 16 bits would move the samples
            locations, weights = (
                emit(aten._to_copy.default, each, dtype=torch.float32)
                for each in (locations, weights)
            )
        locations = emit(aten.mul.Tensor, emit(aten.add.Tensor, locations, 1), 0.5)
    samples = [n[letter] for letter in "bqm" + _sample_axes(n)]
    batch, heads, channels = (graph.size(n[letter], result) for letter in "bmd")
    levels, pixels = _levels(graph, found, result)
    inputs = (
        emit(aten.reshape.default, values, [batch, pixels, heads, channels]),
        *levels,
        shaped(locations, *samples, 2),
        shaped(weights, *samples),
    )
    if "k" in n:
        new = emit(torch.ops.opgraft.ms_deform_attn_ragged.default, *inputs, points)
    else:
        new = emit(torch.ops.opgraft.ms_deform_attn.default, *inputs)
    if names(order) != ours:
        letters = sorted("bqmd", key="".join(names(order) or ()).find)
        new = shaped(new, *(n[letter] for letter in "bqmd"))
        new = emit(aten.permute.default, new, ["bqmd".index(letter) for letter in letters])
    what = f"{len(points)} levels of {n.get('p', points)} points in one node"
    graph.replace(result, shaped(new, *value(result).shape), what, found.total)


def apply(graph: Graph) -> None:
    for node in graph.nodes():
        if kind(node) == aten.sum:
            with graph.attempt(node):
                if found := _find_sum(node):
                    _replace(graph, found)
