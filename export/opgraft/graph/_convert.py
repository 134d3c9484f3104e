"""Repairs and speeds up an ONNX file that another tool wrote. It needs no torch."""

import hashlib
import logging
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from .._errors import InputError, require_choice, require_tolerance
from .._files import PathLike, external_files, publish, require_distinct, require_file, staging
from .._libraries import Libraries, checked_libraries, for_onnxruntime
from .._onnx.bodies import least_opset
from .._onnx.model import all_nodes, read_model, tensors
from .._onnx.quantized import is_quantized
from .._registry import find
from ..runtime._checking.skeleton import read_without_weights, without_local_functions
from . import _precision, _save
from ._comparison import compare
from ._foreign import Replaced, mark_foreign_nodes, replace_foreign_nodes
from ._opsets import opset_of, raised
from ._passes import rewrite as apply_rules
from ._passes import rules_for, tune
from ._replacement import OpsetTooOldError
from ._report import Check, Finding, summarized

_CHUNK_BYTES = 1 << 24

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class ConvertReport:
    """What `convert_onnx` did."""

    path: Path
    """The new file."""
    opset: int
    """Its ONNX opset."""
    converted: dict[str, int]
    """How many custom nodes of each type were replaced."""
    notes: list[str]
    """What could not be done or checked, and other things to know."""
    rewrites: list[Finding] = field(default_factory=list)
    """Each pattern that was replaced."""
    near_misses: list[Finding] = field(default_factory=list)
    """Each pattern that almost matched."""
    checks: list[Check] = field(default_factory=list)
    """Each run of the new file against the original."""
    nodes: dict[str, int] = field(default_factory=dict)
    """How many opgraft nodes of each type the new file has."""

    def __str__(self) -> str:
        old, new = (
            ", ".join(f"{count} {kind}" for kind, count in counts.items())
            for counts in (self.converted, self.nodes)
        )
        lines = [f"{self.path}: opset {self.opset}, {new or 'no opgraft nodes'}"]
        lines += [f"  converted {old}"] if old else []
        lines += [f"  rewrote {line}" for line in summarized(self.rewrites)]
        lines += [f"  left {line}" for line in summarized(self.near_misses)]
        lines += [f"  checked with {check}" for check in self.checks]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])


def _our_nodes(nodes: Any) -> dict[str, int]:
    return dict(Counter(node.op_type for node in nodes if find(node.domain, node.op_type)))


def _copy(source: Path, folder: Path, target: Path, near_misses: list[Finding]) -> ConvertReport:
    """Each file of external weights goes beside `target`, named after its content."""
    model, names = read_model(source), dict[str, str]()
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
    (folder / target.name).write_bytes(model.SerializeToString())
    publish(folder / target.name, target)
    notes, nodes = ["there was nothing to change, so this is a copy"], _our_nodes(all_nodes(model))
    return ConvertReport(target, opset_of(model), {}, notes, [], near_misses, [], nodes)


def _repaired(
    proto: onnx.ModelProto, opset: int, source: Path, scratch: Path
) -> tuple[ir.Model, Replaced]:
    _log.info("Reading the graph")
    proto = raised(proto, opset, source)
    try:
        return (model := _save.load(proto, scratch)), replace_foreign_nodes(model)
    except OpsetTooOldError as error:
        return _repaired(proto, error.opset, source, scratch)


def _narrow(model: ir.Model, precision: str, source: Path) -> bool:
    """Says whether that changed the model."""
    if present := _precision.narrow_type_of(model):
        if present != precision:
            raise InputError(
                f"{source} computes in {present} already; convert its float32 original"
            )
        return False
    _precision.convert(model, precision)
    _precision.widen_what_cuda_lacks(model)
    return _precision.narrow_type_of(model) is not None


def convert_onnx(
    source: PathLike,
    path: PathLike,
    *,
    rewrite: bool = True,
    precision: str | None = None,
    verify: bool = True,
    inputs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    tolerance: float | None = None,
    libraries: Libraries = (),
) -> ConvertReport:
    """Repairs an ONNX file that another tool wrote, so that it loads anywhere and uses our kernels.

    The custom nodes of mmcv, mmdeploy and TensorRT's plugins become ours or standard ones. If any
    cannot, one error lists them all.

    Args:
        source: The ONNX file to read.
        path: The file to write. It is replaced only when everything has passed.
        rewrite: Whether also to find our operators among the standard nodes.
        precision: "fp16" or "bf16", as for `to_onnx`.
        verify: Whether to run the new file against the original, where ONNX Runtime can run that.
        inputs: Arrays for the check, by name. The other inputs are random.
        shapes: The shapes of the random inputs, by name. By default they are guessed.
        tolerance: The relative L2 error allowed in each output.
        libraries: ONNX Runtime libraries for the original's custom nodes.

    Returns:
        A report, which prints as a summary.

    Example:
        >>> report = opgraft.convert_onnx("model.onnx", "half.onnx", precision="fp16")
        >>> all(check.error < check.tolerance for check in report.checks)
        True
    """
    require_choice("precision", precision, (None, *_precision.PRECISIONS))
    require_tolerance(tolerance)
    old, target, named = require_file(source), Path(path), checked_libraries(libraries)
    weights = external_files(old, tensors(read_model(old)))
    for each in (old, *weights, *named):
        require_distinct(each, target)
    with staging(target) as folder, tempfile.TemporaryDirectory(dir=folder) as temporary:
        scratch = Path(temporary)
        proto = read_without_weights(old, scratch)
        is_foreign = mark_foreign_nodes(proto, old)
        rules = rules_for({node.op_type for node in all_nodes(proto)}) if rewrite else []
        if precision and is_quantized(proto):
            raise InputError(f"{old} is quantised, so it cannot become {precision}")
        if not (is_foreign or rules or precision):
            return _copy(old, folder, target, [])

        opset = least_opset("bfloat16" if precision == "bf16" else "float32")
        model, replaced = _repaired(without_local_functions(proto), opset, old, scratch)
        repaired = scratch / "repaired.onnx" if is_foreign else None
        if repaired and verify:
            ir.save(model, repaired, format="protobuf")
        if rewrite:
            rules = rules_for({node.op_type for node in model.graph.all_nodes()})
        rewrites, near_misses = apply_rules(model, replaced.shapes, rules)
        if rewrite:
            tune(model)
        narrowed = precision is not None and _narrow(model, precision, old)
        if not (is_foreign or rewrites or narrowed):
            return _copy(old, folder, target, near_misses)

        _log.info("Writing the file")
        new_weights = _save.save(model, folder / target.name, external=bool(weights))
        report = ConvertReport(
            *(target, model.opset_imports[""], replaced.converted, replaced.notes),
            *(rewrites, near_misses, [], _our_nodes(model.graph.all_nodes())),
        )
        del model, replaced
        checks, notes = list[Check](), ["not checked"]
        if verify:
            original = None if is_foreign and not for_onnxruntime(named) else old
            files = folder / target.name, original, repaired, scratch
            checks, notes = compare(*files, inputs or {}, shapes or {}, tolerance, named)
        if new_weights:
            publish(new_weights, target.with_name(new_weights.name))
        publish(folder / target.name, target)
    return replace(report, checks=checks, notes=report.notes + notes)
