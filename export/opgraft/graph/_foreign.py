"""Replaces the custom nodes that mmcv, mmdeploy and TensorRT's plugins leave in a file."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes.common import RemoveUnusedNodesPass

from .._errors import InputError
from .._onnx.model import count_by_type, foreign_nodes
from .._registry import converters
from ._passes._shapes import Shapes
from ._replacement import Replacement

_MARKED = "mmcv"
_OLD_DOMAINS = (_MARKED, "mmdeploy", "")  # mmcv before 1.3.12 wrote no domain


@dataclass(frozen=True)
class Replaced:
    shapes: Shapes
    converted: dict[str, int]
    notes: list[str]


def _is_convertible(node: onnx.NodeProto) -> bool:
    """TensorRT finds a plugin by its type alone, so NVIDIA's nodes come in any domain."""
    known = node.domain in _OLD_DOMAINS or node.op_type.endswith("_TRT")
    return known and node.op_type in converters()


def mark_foreign_nodes(model: onnx.ModelProto, source: Path) -> bool:
    """Puts them in one domain, which ONNX's tools pass over. Says whether there are any."""
    found = foreign_nodes(model)
    if unknown := [node for node in found if not _is_convertible(node)]:
        raise InputError(
            f"{source} has nodes that opgraft cannot convert: {count_by_type(unknown)}; nothing "
            "was written"
        )
    for node in found:
        node.domain = _MARKED
    scopes: list[Any] = [model, *model.functions] if found else []
    for scope in scopes:
        kept = [each for each in scope.opset_import if each.domain != _MARKED]
        del scope.opset_import[:]
        scope.opset_import.extend([*kept, helper.make_opsetid(_MARKED, 1)])
    return bool(found)


def replace_foreign_nodes(model: ir.Model) -> Replaced:
    """Those that were marked, in place."""
    converted: Counter[str] = Counter()
    notes: list[str] = []

    def replace(shapes: Shapes, node: ir.Node) -> bool:
        if node.domain != _MARKED:
            return False
        converted[node.op_type] += 1
        (new := Replacement(model, shapes, node)).convert(converters()[node.op_type])
        notes.extend(new.notes)
        return True

    shapes = Shapes(model, replace)
    if converted:
        RemoveUnusedNodesPass()(model)
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    return Replaced(shapes, dict(converted), list(dict.fromkeys(notes)))
