"""From a captured model to a file."""

import json
import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.export import ExportedProgram

from .._errors import InputError
from .._onnx.model import EXAMPLE_SHAPES, REWRITES, count_by_type, is_foreign
from .._registry import find
from .._torch.exporting import recurrent_layers_as_loops
from . import _save
from ._capture import Captured
from ._library_model import LibraryModel
from ._lower import Options, functional, lower
from ._report import Finding
from ._rewrites import by_module, rewrite, with_own_constants

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class Written:
    path: Path
    weights: Path | None
    opset: int
    inputs: list[str]
    outputs: list[str]
    nodes: dict[str, int]
    rewrites: list[Finding]
    near_misses: list[Finding]
    foreign_nodes: str
    """How many there are of each type that has neither a stock kernel nor a body."""


def _dynamic_sizes(program: ExportedProgram) -> set[tuple[str, int]]:
    """By input and axis. A later pass that fixes a size does so in this program too."""
    return {
        (node.name, axis)
        for node in program.graph.find_nodes(op="placeholder")
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    }


@dataclass(frozen=True)
class Writer:
    captured: Captured
    options: Options

    def write(self, path: Path, rules: Collection[str] | None) -> Written:
        """Applies only the rewrite rules with these names, or all of them for None."""
        dynamic = _dynamic_sizes(self.captured.program)
        with recurrent_layers_as_loops(bool(dynamic)):
            written = self._write(path, rules)
        if fixed := sorted(dynamic - _dynamic_sizes(self.captured.program)):
            raise InputError(
                f"axis {fixed[0][1]} of {fixed[0][0]} was declared dynamic, but torch fixed it "
                "while converting the model's operators; make that axis static"
            )
        return written

    def _write(self, path: Path, rules: Collection[str] | None) -> Written:
        captured, rewriting = self.captured, rules is None or bool(rules)
        _log.info("Rewriting the graph" if rewriting else "Preparing the graph")
        program = with_own_constants(functional(captured.program))
        kept = self.options.custom_translation_table
        rewrites, near_misses = rewrite(program, rules, kept) if rewriting else ([], [])
        rewritten = by_module(program, rewrites)
        _log.info("Converting to ONNX")
        model, later, later_misses = lower(program, self.options, rules)
        rewrites, near_misses = rewrites + later, near_misses + later_misses
        rewritten += [(finding.module, str(finding)) for finding in later]
        shapes = [list(getattr(leaf, "shape", ())) for leaf in captured.fed(captured.leaves())]
        model.metadata_props[EXAMPLE_SHAPES] = json.dumps(shapes)
        if isinstance(captured.reference, LibraryModel):
            model.metadata_props.update(captured.reference.file_metadata())
        if rewrites:
            model.metadata_props[REWRITES] = json.dumps(rewritten)
        _log.info("Writing the file")
        graph, local = model.graph, {identifier[:2] for identifier in model.functions}
        return Written(
            path,
            _save.save(model, path),
            model.opset_imports[""],
            [value.name or "" for value in graph.inputs],
            [value.name or "" for value in graph.outputs],
            dict(
                Counter(
                    node.op_type for node in graph.all_nodes() if find(node.domain, node.op_type)
                )
            ),
            rewrites,
            near_misses,
            count_by_type(n for n in graph.all_nodes() if is_foreign(n.domain, n.op_type, local)),
        )
