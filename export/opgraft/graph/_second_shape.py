"""Other inputs for a model with dynamic shapes, made from its example."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from ..runtime._resizing import repeated, resized
from ._branches import Branch
from ._capture import Captured
from ._reference import as_array

# The other side of a branch is tried only up to this many times the example's size, plus 64.
_LARGEST_GROWTH = 4


def _expressions(captured: Captured) -> list[list[Any]]:
    """For each leaf of the example, its dimensions as numbers or sympy expressions."""
    program = captured.program
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    specs = program.graph_signature.input_specs
    values = [
        node.meta.get("val")
        for node, spec in zip(placeholders, specs, strict=True)
        if spec.kind == InputKind.USER_INPUT
    ]
    shapes = [
        v.shape if isinstance(v, torch.Tensor) else [v] if isinstance(v, torch.SymInt) else []
        for v in values
    ]
    return [[d.node.expr if isinstance(d, torch.SymInt) else d for d in shape] for shape in shapes]


def _example_sizes(leaves: list[Any], shapes: list[list[Any]]) -> dict[Any, int]:
    """The value of each symbol in the example. A derived dimension is a * symbol + b."""
    sizes = {}
    for leaf, shape in zip(leaves, shapes, strict=True):
        extents = leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]
        for dim, extent in zip(shape, extents, strict=False):
            if not isinstance(dim, int) and len(dim.free_symbols) == 1:
                (symbol,) = dim.free_symbols
                offset = int(dim.subs(symbol, 0))
                sizes[symbol] = (extent - offset) // (int(dim.subs(symbol, 1)) - offset)
    return sizes


def _resized(leaf: Any, shape: list[int], resize: Callable[..., Any]) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return shape[0] if shape else leaf
    if list(leaf.shape) == shape:
        return leaf
    return torch.tensor(resize(as_array(leaf), shape), dtype=leaf.dtype, device=leaf.device)


def _at_sizes(
    leaves: list[Any], shapes: list[list[Any]], sizes: dict[Any, int], resize: Callable[..., Any]
) -> list[Any]:
    wanted = [[d if isinstance(d, int) else int(d.subs(sizes)) for d in s] for s in shapes]
    return [_resized(leaf, shape, resize) for leaf, shape in zip(leaves, wanted, strict=True)]


def is_dynamic(captured: Captured) -> bool:
    return bool(_example_sizes(captured.leaves(), _expressions(captured)))


def candidates(captured: Captured) -> Iterator[list[Any]]:
    """Inputs within the declared ranges: first with every dimension changed, then with one.

    The model may still refuse some, as it can need sizes to be multiples of something. The last
    ones only repeat the example's values, for a model that takes no others.
    """
    leaves, shapes = captured.leaves(), _expressions(captured)
    sizes = _example_sizes(leaves, shapes)
    ranges = captured.program.range_constraints

    def options(position: int, symbol: Any) -> list[int]:
        size, bounds = sizes[symbol], ranges.get(symbol)
        # Steps differ between symbols, so that two which were mixed up do not agree by chance.
        tried = [size + 1 + position, size * 2, size - 1, size // 2, size + 1]
        allowed = [
            n for n in tried if n >= 1 and (bounds is None or bounds.lower <= n <= bounds.upper)
        ]
        return [n for n in dict.fromkeys(allowed) if n != size]

    choices = {symbol: options(position, symbol) for position, symbol in enumerate(sizes)}
    rounds = range(max(map(len, choices.values()), default=0))
    changes = [{s: each[i % len(each)] for s, each in choices.items() if each} for i in rounds]
    if len(choices) > 1:
        changes += [{symbol: size} for symbol, each in choices.items() for size in each]
    for resize, change in itertools.product((resized, repeated), changes):
        yield _at_sizes(leaves, shapes, sizes | change, resize)


def other_side(captured: Captured, branch: Branch) -> Iterator[list[Any]]:
    """Inputs near the example for which the branch goes the other way."""
    leaves, shapes = captured.leaves(), _expressions(captured)
    sizes = _example_sizes(leaves, shapes)
    if not branch.condition.free_symbols <= set(sizes):
        return
    limits = [abs(int(atom)) for atom in branch.condition.atoms() if atom.is_Integer]
    for symbol, size in sizes.items():
        if symbol not in branch.condition.free_symbols:
            continue
        tried = {1, size // 2, size * 2, size * _LARGEST_GROWTH}
        tried |= {each + step for each in (size, *limits) for step in (-1, 0, 1)}
        tried |= {size + step for each in limits for step in (each, -each, -size % max(each, 1))}
        for other in sorted(tried, key=lambda each: abs(each - size)):
            changed = sizes | {symbol: other}
            near = other in branch.declared and other <= _LARGEST_GROWTH * size + 64
            if near and not branch.condition.subs(changed):
                yield _at_sizes(leaves, shapes, changed, resized)
