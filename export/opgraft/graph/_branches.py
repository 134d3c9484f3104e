"""The conditions on dynamic sizes that the model's own Python tested while it was captured.

A graph holds only the side that the example took, and a file does not enforce the condition.
"""

import sys
from dataclasses import dataclass
from traceback import FrameSummary
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ._places import is_the_users


@dataclass(frozen=True)
class Branch:
    condition: Any
    """A sympy expression that holds for the example."""
    line: str
    declared: range
    """Sizes that the user is known to allow."""

    def advice(self) -> str:
        return (
            f"the code at {self.line} branches on a dynamic size, and a file holds only the "
            "example's side; keep that size to one side with torch.export.Dim, or use torch.cond"
        )


def branches_in(program: ExportedProgram, dynamic_shapes: Any) -> tuple[Branch, ...]:
    """Those that torch's operators test only choose between forms that give the same result."""
    values = [node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"]
    sizes = [size for value in values for size in getattr(value, "shape", [value])]
    symbolic: Any = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    # torch applies the bounds of Dim.DYNAMIC(min=, max=) only afterwards, and not by symbol.
    specs = pytree.tree_leaves(dynamic_shapes)
    hints = [each for each in specs if isinstance(each, type(torch.export.Dim.DYNAMIC))]
    least = max([1, *(each.min for each in hints if each.min)])
    most = min([sys.maxsize, *(each.max for each in hints if each.max)])
    found = []
    for guard in symbolic.node.shape_env.guards if symbolic is not None else ():
        frame = guard.sloc.framework_loc
        if isinstance(frame, FrameSummary) and is_the_users(frame.filename):
            line = f"{frame.filename}:{frame.lineno}"
            found.append(Branch(guard.expr, line, range(least, most + 1)))
    return tuple(found)


def holds_for_one_image(program: ExportedProgram, dynamic_shapes: Any) -> bool:
    """Whether a program that was captured with two took the sides that one would take."""
    (name,) = program.graph_signature.user_inputs
    (images,) = (node.meta["val"] for node in program.graph.nodes if node.name == name)
    symbols = [size.node for size in images.shape[1:] if isinstance(size, torch.SymInt)]
    sizes = {size.expr: size.hint for size in symbols} | {images.shape[0].node.expr: 1}
    return all(each.condition.subs(sizes) for each in branches_in(program, dynamic_shapes))
