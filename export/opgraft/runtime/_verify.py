"""Compares an ONNX file or an engine with its reference, and finds where it first goes wrong."""

import functools
import logging
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import InputError, OpgraftError, require_tolerance
from .._files import require_file
from .._libraries import Libraries, checked_libraries
from .._onnx.compare import TOLERANCES, first_difference, mention_flips
from .._onnx.model import interface, rewrites_in
from .._onnx.quantized import int8_tolerance
from .._onnx.tensors import TensorInfo, spell
from ._arrays import restore_bfloat16
from ._build import build_engine
from ._checking.examining import (
    AGREES_INSIDE,
    Case,
    Failure,
    File,
    Outcome,
    examine_engine,
    examine_file,
)
from ._checking.sessions import run_as
from ._engine_check import rebuilt
from ._engine_runner import EngineRunner
from ._load import load, onnx_device
from ._samples import Sample, Shapes, example_shapes, samples
from ._tensorrt import engine_backend

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class Run:
    size: str
    shapes: dict[str, tuple[int, ...]]
    error: float | None  # None where the result is wrong
    flipped: int = 0

    def __str__(self) -> str:
        shapes = ", ".join(f"{name} {spell(shape)}" for name, shape in self.shapes.items())
        result = "wrong" if self.error is None else f"error {self.error:.1e}"
        return f"{self.size}, {shapes}: {result}{mention_flips(self.flipped)}"


@dataclass(frozen=True)
class Mismatch:
    tensor: str
    module: str
    message: str


@dataclass
class VerifyReport:
    path: Path
    reference: str
    tolerance: float
    runs: list[Run] = field(default_factory=list)
    mismatch: Mismatch | None = None
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        verdict = "differs from" if self.mismatch else f"agrees to {self.tolerance:g} with"
        lines = [f"{self.path} {verdict} {self.reference}", *(f"  {run}" for run in self.runs)]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])


def _saved(path: Path) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {
                name: (array := archive[name]).view(restore_bfloat16(array.dtype))
                for name in archive
            }
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is truncated or is not a .npz file of arrays") from error


class _OnnxSubject:
    def __init__(self, file: File, device: str, kernels: str) -> None:
        self.file: File | None = file
        self._file, self._gpu, self._kernels = file, onnx_device(device), kernels
        self.tolerance, self.notes = file.tolerance, []
        self.inputs, self.outputs = interface(file.skeleton.model)
        self.shapes: Mapping[str, Shapes] = {"usual": example_shapes(file.skeleton.model)}
        self.values: Mapping[str, Any] = {}
        if file.dtype == "bfloat16" and not self._gpu:
            self.notes.append(
                "it ran as a float32 copy that rounds to bfloat16: the CPU provider lacks "
                "bfloat16 operators"
            )

    def examine(self, cases: list[Case], source: File | None, tolerance: float) -> list[Outcome]:
        reference = source.as_reference if source else None
        return examine_file(self._file, cases, reference, tolerance, self._kernels, self._gpu)


class _EngineSubject:
    def __init__(
        self, path: Path, source: File | None, device: str, kernels: str, libraries: Sequence[Path]
    ) -> None:
        runner = load(path, device=device, libraries=libraries)
        assert isinstance(runner, EngineRunner)
        self.file, self._runner, self.notes = source, runner, list[str]()
        own = int8_tolerance(runner.metadata), TOLERANCES["tf32"]
        self.tolerance = max(source.tolerance if source else 0, *own)
        self.inputs, self.outputs = runner.inputs, runner.outputs
        self.shapes: Mapping[str, Shapes] = runner.profile_by_size()
        self.values: Mapping[str, Any] = runner.values_by_size()
        build = functools.partial(build_engine, backend=runner.backend, kernels=kernels)
        self._rebuild = functools.partial(rebuilt, build, runner)

    def examine(self, cases: list[Case], source: File | None, tolerance: float) -> list[Outcome]:
        outcomes = []
        for case in cases:
            got = run_as(self._runner, case.feeds)
            if source:
                outcome = examine_engine(source, case, got, tolerance, self._rebuild, trace=True)
            else:
                name, reason, error = first_difference(got, case.want, tolerance)
                outcome = Outcome(error, failure=Failure(name, reason) if name else None)
            outcomes.append(outcome)
            if outcome.failure:
                break
        return outcomes


def _expected(
    source: File, wanted: Sequence[Sample], notes: list[str]
) -> list[tuple[Sample, Case]]:
    runner, found = source.as_reference.start(), []
    for sample in wanted:
        _log.info("Running the reference at the %s shapes", sample.size)
        try:
            found.append((sample, Case(sample.feeds, run_as(runner, sample.feeds))))
        except OpgraftError:
            if not sample.guessed:
                raise
            notes.append(f"the model refuses the {sample.size} shapes that were tried; state them")
    return found


def _from_saved(
    path: Path,
    subject: _OnnxSubject | _EngineSubject,
    inputs: Mapping[str, Any],
    shapes: Mapping[str, Shapes],
) -> tuple[Sample, Case]:
    saved = _saved(path)
    inputs = {i.name: saved[i.name] for i in subject.inputs if i.name in saved} | dict(inputs)
    needed = [i.name for i in subject.inputs if i.name not in inputs]
    if needed := needed + [o.name for o in subject.outputs if o.name not in saved]:
        raise InputError(f"{path} lacks {', '.join(needed)}")
    if any(shapes.values()):
        raise InputError("saved outputs fix the shapes")
    sample = samples(subject.inputs, inputs, {}, {})[0]
    return sample, Case(sample.feeds, {o.name: saved[o.name] for o in subject.outputs})


def _require_same_names(
    kind: str, path: Path, ours: Sequence[TensorInfo], source: Path, theirs: Sequence[TensorInfo]
) -> None:
    first, second = (sorted(info.name for info in each) for each in (ours, theirs))
    if first != second:
        raise InputError(f"{path} has the {kind} {first}, and {source} has {second}")


def _describe(failure: Failure, file: File | None, source: File | None) -> Mismatch:
    computed = file.skeleton.computed if file else {}
    tensor = failure.tensor or computed.get(failure.output)
    if file is None or tensor is None:
        return Mismatch(failure.output, "", f"{failure.output} {failure.reason}")
    message = f"{tensor} {failure.how or failure.reason}"
    # A rewrite that both files have cannot be what sets them apart, unless they are one file.
    shared = rewrites_in(source.skeleton.model) if source and source is not file else []
    for module, line in rewrites_in(file.skeleton.model) if failure.tensor else []:
        if module == tensor.module and (module, line) not in shared:
            message += f'; the export rewrote that module ("{line}")'
            break
    return Mismatch(tensor.name, tensor.module, message)


def verify(
    path: Path,
    reference: Path | None,
    inputs: Mapping[str, Any],
    shapes: Mapping[str, Shapes],
    *,
    device: str = "auto",
    kernels: str = "auto",
    tolerance: float | None = None,
    libraries: Libraries = (),
) -> VerifyReport:
    """`reference` is an ONNX file, by default `path` itself, or a .npz of inputs and outputs."""
    is_engine = engine_backend(require_file(path))
    if is_engine and reference is None:
        raise InputError("an engine needs --reference: its ONNX file, or saved outputs")
    require_tolerance(tolerance)
    reference, named = require_file(reference or path), checked_libraries(libraries)
    is_saved = reference.suffix.lower() == ".npz"

    with tempfile.TemporaryDirectory() as folder:
        read = functools.cache(lambda each: File(each, Path(folder), named))
        source = None if is_saved else read(reference)
        subject = (
            _EngineSubject(path, source, device, kernels, named)
            if is_engine
            else _OnnxSubject(read(path), device, kernels)
        )
        tolerance = subject.tolerance if tolerance is None else tolerance
        against = f"the bodies of {reference} on stock ONNX Runtime" if source else str(reference)
        report = VerifyReport(path, against, tolerance, notes=subject.notes)
        if source:
            their_inputs, their_outputs = interface(source.skeleton.model)
            _require_same_names("inputs", path, subject.inputs, reference, their_inputs)
            _require_same_names("outputs", path, subject.outputs, reference, their_outputs)
            wanted = samples(subject.inputs, inputs, shapes, subject.shapes, values=subject.values)
            pairs = _expected(source, wanted, report.notes)
        else:
            pairs = [_from_saved(reference, subject, inputs, shapes)]

        _log.info("Checking %s", path)
        outcomes = subject.examine([case for _, case in pairs], source, tolerance)
        for (sample, case), outcome in zip(pairs, outcomes, strict=False):
            error = None if outcome.failure else outcome.error
            report.runs.append(Run(sample.size, case.shapes, error, outcome.flipped))
            report.notes += [note for note in outcome.notes if note not in report.notes]
            if not (failure := outcome.failure):
                continue
            if not failure.tensor and not source and subject.file:
                # Saved outputs show nothing inside, but the file's own bodies do.
                own = [case for _, case in _expected(subject.file, [sample], [])]
                again = subject.examine(own, subject.file, tolerance)[-1].failure
                again = again or replace(failure, untraced=AGREES_INSIDE)
                failure = again if again.tensor else replace(failure, untraced=again.untraced)
            report.mismatch = _describe(failure, subject.file, source)
            if not failure.tensor:
                why = failure.untraced
                report.notes.append(f"the fault was not traced inside the model, as {why}")
    return report
