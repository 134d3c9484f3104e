"""Another set of inputs for a model with dynamic shapes, made from its example."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from ..runtime._resizing import repeated, resized
from ._capture import Captured
from ._reference import as_array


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
        v.shape if isinstance(v, torch.Tensor) else [v] * isinstance(v, torch.SymInt)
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
        wanted = [
            [d if isinstance(d, int) else int(d.subs(sizes | change)) for d in s] for s in shapes
        ]
        yield [_resized(leaf, shape, resize) for leaf, shape in zip(leaves, wanted, strict=True)]
