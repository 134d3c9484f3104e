"""The conditions on dynamic sizes that the model's own Python tested while it was captured.

A graph holds only the side that the example took, and a file does not enforce the condition.
Splitting a dynamic axis is such a test too, as the graph holds the example's number of pieces.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from ..._matching.fx.nodes import arguments, value
from ..._torch.internals import example_size, expression, guards_of, tree_leaves
from .places import is_the_users, place_of

aten = torch.ops.aten
_SPLITS = (
    aten.split.Tensor,
    aten.unsafe_split.Tensor,
    aten.chunk.default,
    aten.tensor_split.sections,
)


@dataclass(frozen=True)
class Branch:
    """A test of a dynamic size in the user's code, of which the graph holds only one side."""

    condition: Any
    """A sympy expression that holds for the example."""
    line: str
    declared: range
    """Sizes that the user is known to allow."""
    splits: bool = False

    def advice(self) -> str:
        if self.splits:
            return (
                f"the code at {self.line} splits a dynamic axis, and a file holds only the "
                "example's pieces; bound that size, as with torch.export.Dim.DYNAMIC(max=...)"
            )
        return (
            f"the code at {self.line} branches on a dynamic size, and a file holds only the "
            "example's side; keep that size to one side with torch.export.Dim, or use torch.cond"
        )


def _has_the_same_pieces(node: torch.fx.Node) -> Any:
    """As the example has. It is a plain bool for a fixed axis."""
    given = torch.fx.map_arg(arguments(node), value)
    length, count = value(node.all_input_nodes[0]).shape[given["dim"]], len(value(node))
    if isinstance(length, int):
        return True
    if node.target is aten.tensor_split.sections:  # whose first pieces take the remainder
        return length % count == (example_size(length) or 0) % count
    size = (length - 1) // given["chunks"] + 1 if "chunks" in given else given["split_size"]
    return (length + size - 1) // size == count


def _splits_in(program: ExportedProgram, declared: range) -> Iterator[Branch]:
    graphs = (each.graph for each in program.graph_module.modules() if hasattr(each, "graph"))
    for node in (node for graph in graphs for node in graph.nodes if node.target in _SPLITS):
        if isinstance(same := _has_the_same_pieces(node), torch.SymBool):
            condition, place = expression(same), place_of(node)
            yield Branch(condition, f"{place.file}:{place.line}", declared, splits=True)


def branches_in(program: ExportedProgram, dynamic_shapes: Any) -> tuple[Branch, ...]:
    """The user's own, and the splits. torch's others choose between forms with the same result."""
    if not dynamic_shapes:
        return ()
    # torch applies the bounds of Dim.DYNAMIC(min=, max=) only afterwards, and not by symbol.
    specs = tree_leaves(dynamic_shapes)
    hints = [each for each in specs if isinstance(each, type(torch.export.Dim.DYNAMIC))]
    least = max([1, *(each.min for each in hints if each.min)])
    most = min([sys.maxsize, *(each.max for each in hints if each.max)])
    declared, guards, found = range(least, most + 1), guards_of(program), []
    for condition, frame in guards:
        if is_the_users(frame.filename):
            found.append(Branch(condition, f"{frame.filename}:{frame.lineno}", declared))
    # Where the range of a named Dim settles a split, torch has not had to test that size.
    tested = {symbol for condition, _ in guards for symbol in condition.free_symbols}
    found += [each for each in _splits_in(program, declared) if each.condition.has(*tested)]
    return tuple(found)


def holds_for(example: Sequence[Any], program: ExportedProgram, dynamic_shapes: Any) -> bool:
    """Whether a program that was captured at other sizes takes these leaves, on the same sides."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    sizes = {}
    for name, leaf in zip(program.graph_signature.user_inputs, example, strict=True):
        if not hasattr(leaf, "shape"):
            continue
        for traced, size in zip(values[str(name)].shape, leaf.shape, strict=True):
            if isinstance(traced, torch.SymInt) and not expression(traced).is_number:
                sizes[expression(traced)] = size
            elif traced != size:
                return False
    tests = (each.condition.subs(sizes) for each in branches_in(program, dynamic_shapes))
    return all(test.free_symbols or test for test in tests)
