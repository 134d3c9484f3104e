"""Turns the mmcv and mmdeploy nodes in an existing ONNX file into ours. It needs no torch."""

import functools
import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper

from .._errors import InputError, summary
from .._files import PathLike, external_files, publish, require_distinct, require_file, staging
from .._native import DOMAIN, DOMAIN_VERSION, library
from .._onnx import bodies
from .._onnx.model import (
    count_by_type,
    foreign_nodes,
    graphs,
    our_functions,
    our_nodes,
    read_model,
    tensors,
)
from .._registry import built_in_parts
from ._replacement import Replacement

_OLD_DOMAIN = "mmcv"
_OLD_DOMAINS = (_OLD_DOMAIN, "mmdeploy", "")  # mmcv before 1.3.12 wrote no domain
_LEAST_OPSET = 9
_CHUNK_BYTES = 1 << 24


@dataclass(frozen=True)
class ConvertReport:
    path: Path
    opset: int
    converted: dict[str, int]
    """How many nodes of each old type became ours."""
    notes: list[str]

    def __str__(self) -> str:
        nodes = ", ".join(f"{count} {kind}" for kind, count in self.converted.items())
        lines = [f"{self.path}: opset {self.opset}, converted {nodes or 'nothing'}"]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])


@functools.cache
def _converters() -> dict[str, Callable[[Replacement], list[str]]]:
    return {
        name: each for part in built_in_parts("foreign") for name, each in part.CONVERTERS.items()
    }


def _is_convertible(node: onnx.NodeProto) -> bool:
    return node.domain in _OLD_DOMAINS and node.op_type in _converters()


def _refuse_unknown_nodes(model: onnx.ModelProto, source: Path) -> None:
    """One inside a function is not converted either."""
    in_functions = [node for function in model.functions for node in function.node]
    if unknown := [n for n in foreign_nodes(model) if not _is_convertible(n) or n in in_functions]:
        raise InputError(
            f"{source} has nodes that opgraft cannot convert: {count_by_type(unknown)}; nothing "
            "was written"
        )


def _replace_nodes(model: onnx.ModelProto, opset: int) -> list[str]:
    """Gives the converters' notes."""
    notes = []
    for graph in reversed(list(graphs(model.graph))):
        nodes = []
        for node in graph.node:
            if _is_convertible(node):
                new = Replacement(node)
                nodes += new.nodes(_converters()[node.op_type](new))
                notes.append(new.note)
            else:
                nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)
    kept = [each for each in model.opset_import if each.domain not in ("mmcv", "mmdeploy", DOMAIN)]
    del model.opset_import[:]
    model.opset_import.extend([*kept, helper.make_opsetid(DOMAIN, DOMAIN_VERSION)])
    for op_type in sorted({node.op_type for node in our_nodes(model)} - set(our_functions(model))):
        model.functions.append(bodies.body(library().onnx_ops[op_type], opset))
    return list(dict.fromkeys(filter(None, notes)))


def _raise_opset(model: onnx.ModelProto, source: Path) -> tuple[onnx.ModelProto, int]:
    """To what the bodies need."""
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    if opset < _LEAST_OPSET:
        raise InputError(f"{source} is in opset {opset}; converting needs {_LEAST_OPSET} or later")
    if all(each.domain != _OLD_DOMAIN for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_OLD_DOMAIN, 1))
    if opset < (least := bodies.least_opset("float32")):
        try:
            if model.functions:  # the version converter would drop them
                model = onnx.inliner.inline_local_functions(model)
            model, opset = onnx.version_converter.convert_version(model, least), least
        except (
            RuntimeError,
            onnx.version_converter.ConvertError,
            onnx.shape_inference.InferenceError,
        ) as error:
            raise InputError(
                f"cannot raise {source} from opset {opset} to {least}: {summary(error)}"
            ) from error
    if model.ir_version < 4:  # weights had to be inputs too
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, bodies.LEAST_IR_VERSION)
    return model, opset


def _copy_weights(model: onnx.ModelProto, source: Path, folder: Path, target: Path) -> None:
    """Each file of external weights goes beside `target`, named after its content."""
    names: dict[str, str] = {}
    for entry in (e for t in tensors(model) for e in t.external_data if e.key == "location"):
        if entry.value not in names:
            digest, copy = hashlib.sha256(), folder / f"{target.name}.weights"
            with (source.parent / entry.value).open("rb") as old, copy.open("wb") as new:
                while chunk := old.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    new.write(chunk)
            names[entry.value] = f"{target.stem}.{digest.hexdigest()[:16]}.data"
            publish(copy, target.with_name(names[entry.value]))
        entry.value = names[entry.value]


def convert_onnx(source: PathLike, path: PathLike) -> ConvertReport:
    """Writes a copy of `source` in which mmcv's and mmdeploy's nodes are ours.

    If any custom nodes cannot be converted, one error lists them all and nothing is written.
    """
    old, target = require_file(source), Path(path)
    require_distinct(old, target)
    model = read_model(old)
    for weights in external_files(old, tensors(model)):
        require_distinct(weights, target)
    _refuse_unknown_nodes(model, old)
    found = [node for graph in graphs(model.graph) for node in graph.node if _is_convertible(node)]
    converted = Counter(node.op_type for node in found)
    for node in found:  # the version converter passes over other domains
        node.domain = _OLD_DOMAIN
    notes = []
    if found:
        model, opset = _raise_opset(model, old)
        notes = _replace_nodes(model, opset)
    with staging(target) as folder:
        _copy_weights(model, old, folder, target)
        (folder / target.name).write_bytes(model.SerializeToString())
        publish(folder / target.name, target)
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    return ConvertReport(target, opset, dict(converted), notes)
