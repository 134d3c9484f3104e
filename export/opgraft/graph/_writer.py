"""From a captured model to a file."""

import json
import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._native import DOMAIN
from ..runtime._model import EXAMPLE_SHAPES, REWRITES
from . import _save
from ._capture import Captured
from ._lower import functional, lower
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


@dataclass(frozen=True)
class Writer:
    captured: Captured
    opset: int | None
    precision: str | None
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    dynamic_shapes: Any

    def write(self, path: Path, rules: Collection[str] | None) -> Written:
        """Applies only the rewrite rules with these names, or all of them for None."""
        captured, rewriting = self.captured, rules is None or bool(rules)
        _log.info("Rewriting the graph" if rewriting else "Preparing the graph")
        program = with_own_constants(functional(captured.program))
        rewrites, near_misses = rewrite(program, rules) if rewriting else ([], [])
        rewritten = by_module(program, rewrites)
        _log.info("Converting to ONNX")
        names = self.input_names, self.output_names
        model = lower(program, self.opset, self.precision, *names, self.dynamic_shapes)
        shapes = [list(getattr(leaf, "shape", ())) for leaf in captured.fed(captured.leaves())]
        model.metadata_props[EXAMPLE_SHAPES] = json.dumps(shapes)
        if rewrites:
            model.metadata_props[REWRITES] = json.dumps(rewritten)
        _log.info("Writing the file")
        graph = model.graph
        return Written(
            path,
            _save.save(model, path),
            model.opset_imports[""],
            [value.name or "" for value in graph.inputs],
            [value.name or "" for value in graph.outputs],
            dict(Counter(node.op_type for node in graph.all_nodes() if node.domain == DOMAIN)),
            rewrites,
            near_misses,
        )
