"""Compares an ONNX file or an engine with its reference, and finds where it first goes wrong."""

import logging
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import InputError, OpgraftError
from .._files import require_file
from ._arrays import restore_bfloat16
from ._build import build_engine
from ._compare import TOLERANCES, first_difference
from ._engine_runner import EngineRunner
from ._load import load, onnx_device
from ._model import interface, read_model, tensors
from ._onnx_runner import OnnxRunner
from ._runner import Runner, spell
from ._samples import Sample, Shapes, example_shapes, samples
from ._taps import OverflowProbe, computed, expose, run_as
from ._tensorrt import engine_backend
from ._upcast import narrowest, write_upcast

_TENSORS_AT_ONCE = 64  # bounds the memory that a search takes

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class Run:
    size: str
    shapes: dict[str, tuple[int, ...]]
    error: float | None  # None where the result is wrong

    def __str__(self) -> str:
        shapes = ", ".join(f"{name} {spell(shape)}" for name, shape in self.shapes.items())
        return (
            f"{self.size}, {shapes}: {'wrong' if self.error is None else f'error {self.error:.1e}'}"
        )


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


class _Pair:
    """The file under test, and the ONNX file whose bodies are its reference, if there is one."""

    def __init__(
        self, path: Path, source: Path | None, folder: Path, device: str, kernels: str
    ) -> None:
        self._folder, self._kernels, self._source = folder, kernels, source
        self.backend = engine_backend(path)
        self._gpu = None if self.backend else onnx_device(device)
        self.graph = source if self.backend else path  # names the tensors under test
        self.dtype = narrowest(read_model(self.graph)) if self.graph else "float32"
        self.upcast = not self.backend and not self._gpu and self.dtype == "bfloat16"
        self._subject = self.wide(path) if self.upcast else path
        self.subject = load(path, device=device) if self.backend else self._run_subject([])
        self._reference = source and self.wide(source)

    def wide(self, path: Path) -> Path:
        """The file, or its float32 copy."""
        copy = self._folder / ("source.onnx" if path == self._source else "subject.onnx")
        if copy.exists() or narrowest(read_model(path)) == "float32":
            return copy if copy.exists() else path
        return write_upcast(path, copy)

    def _run_subject(self, names: Sequence[str]) -> Runner:
        model = expose(read_model(self._subject), names) if names else self._subject
        return OnnxRunner(model, self._gpu, self._kernels, tf32=False, folder=self._subject.parent)

    def _rebuilt(self, names: Sequence[str], feeds: Mapping[str, Any]) -> Runner:
        """An engine cannot be looked into, so its source is built again with more outputs."""
        assert self.graph
        assert self.backend
        model = expose(read_model(self.graph), names)
        for location in {
            e.value for t in tensors(model) for e in t.external_data if e.key == "location"
        }:
            if not (link := self._folder / Path(location).name).exists():
                link.symlink_to((self.graph.parent / location).resolve())
        (source := self._folder / "tapped.onnx").write_bytes(model.SerializeToString())
        assert isinstance(self.subject, EngineRunner)
        shapes = {
            name: [array.ravel() if name in self.subject.profile.values else array.shape] * 3
            for name, array in feeds.items()
        }
        built = build_engine(
            source,
            source.with_suffix(".engine"),
            shapes=shapes,
            backend=self.backend,
            kernels=self._kernels,
            verify=False,
        )
        return load(built.path, device=self.subject.device)

    def reference(self, names: Sequence[str] = ()) -> Runner:
        assert self._reference
        model = expose(read_model(self._reference), names)
        return OnnxRunner(model, kernels="none", folder=self._reference.parent, optimise=False)

    def locate(self, feeds: Mapping[str, Any], tolerance: float) -> tuple[str, str] | None:
        """The first tensor that differs from the reference's of the same name, and how."""
        if not self.graph or not self._reference:
            return None
        shared = {tensor.name for tensor in computed(read_model(self._reference))}
        names = [
            tensor.name for tensor in computed(read_model(self.graph)) if tensor.name in shared
        ]
        for start in range(0, len(names), _TENSORS_AT_ONCE):
            some = names[start : start + _TENSORS_AT_ONCE]
            _log.info("Comparing tensors %d to %d of %d", start + 1, start + len(some), len(names))
            got = run_as(
                self._rebuilt(some, feeds) if self.backend else self._run_subject(some), feeds
            )
            want = run_as(self.reference(some), feeds)
            name, reason, _ = first_difference(got, {name: want[name] for name in some}, tolerance)
            if name:
                return name, reason
        return None


def _mismatch(pair: _Pair, name: str, reason: str) -> Mismatch:
    inside = computed(read_model(pair.graph)) if pair.graph else []
    tensor = next((each for each in inside if each.name == name), None)
    return Mismatch(name, tensor.module if tensor else "", f"{tensor or name} {reason}")


def _compare(
    pair: _Pair,
    probe: OverflowProbe | None,
    sample: Sample,
    want: Mapping[str, Any],
    report: VerifyReport,
) -> None:
    name, reason, error = first_difference(
        run_as(pair.subject, sample.feeds), want, report.tolerance
    )
    limited, overflowed, how = probe.run(sample.feeds) if probe else ({}, None, "")
    if overflowed and first_difference(limited, want, report.tolerance)[0]:
        report.mismatch = _mismatch(pair, overflowed.name, how)
    elif name and (located := pair.locate(sample.feeds, report.tolerance)):
        report.mismatch = _mismatch(pair, *located)
    elif name:
        report.mismatch = _mismatch(pair, name, reason)
        report.notes.append(
            "the fault was not traced inside the model, as "
            + (
                "every tensor agrees with the bodies once it is exposed"
                if pair.graph
                else "that needs the ONNX file"
            )
        )
    elif overflowed:
        report.notes.append(f"{overflowed} {how}, though the outputs are still right")
    shapes = {key: array.shape for key, array in sample.feeds.items()}
    report.runs.append(Run(sample.size, shapes, None if report.mismatch else error))


def verify(
    path: Path,
    reference: Path | None,
    inputs: Mapping[str, Any],
    shapes: Mapping[str, Shapes],
    *,
    device: str = "auto",
    kernels: str = "auto",
    tolerance: float | None = None,
) -> VerifyReport:
    """`reference` is an ONNX file, by default `path` itself, or a .npz of inputs and outputs."""
    backend = engine_backend(require_file(path))
    if backend and reference is None:
        raise InputError("an engine needs --reference: its ONNX file, or saved outputs")
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise InputError(f"expected tolerance to be finite and at least 0, got {tolerance}")
    is_saved = reference is not None and require_file(reference).suffix.lower() == ".npz"
    saved = _saved(reference) if reference and is_saved else None
    source = (None if backend else path) if is_saved else reference or path

    with tempfile.TemporaryDirectory() as folder:
        pair = _Pair(path, source, Path(folder), device, kernels)
        subject = pair.subject
        dtype = "tf32" if backend and pair.dtype == "float32" else pair.dtype
        against = str(reference) if is_saved else f"the bodies of {source} on stock ONNX Runtime"
        report = VerifyReport(path, against, TOLERANCES[dtype] if tolerance is None else tolerance)
        if pair.upcast:
            report.notes.append(
                "it ran as a float32 copy: the CPU provider lacks bfloat16 operators"
            )
        if isinstance(subject, EngineRunner):
            infos, known, probe = subject.inputs, subject.profile_by_size(), None
            values = subject.values_by_size()
        else:
            model, values = read_model(path), {}
            infos, known = interface(model)[0], {"usual": example_shapes(model)}
            probe = OverflowProbe(model, pair.wide(path)) if dtype == "float16" else None

        if saved is not None:
            inputs = {i.name: saved[i.name] for i in infos if i.name in saved} | dict(inputs)
            needed = [i.name for i in infos if i.name not in inputs] + [
                o.name for o in subject.outputs if o.name not in saved
            ]
            if needed or any(shapes.values()):
                raise InputError(
                    f"{reference} lacks {', '.join(needed)}"
                    if needed
                    else "saved outputs fix the shapes"
                )
            want = {output.name: saved[output.name] for output in subject.outputs}
            _compare(pair, probe, samples(infos, inputs, {}, {})[0], want, report)
            return report

        bodies = pair.reference()
        for kind in ("inputs", "outputs"):
            ours, theirs = (
                sorted(i.name for i in getattr(each, kind)) for each in (subject, bodies)
            )
            if ours != theirs:
                raise InputError(f"{path} has the {kind} {ours}, and {source} has {theirs}")
        for sample in samples(infos, inputs, shapes, known, values=values):
            _log.info("Checking at the %s shapes", sample.size)
            try:
                want = run_as(bodies, sample.feeds)
            except OpgraftError:
                if not sample.guessed:
                    raise
                report.notes.append(
                    f"the model refuses the {sample.size} shapes that were tried; state them"
                )
                continue
            _compare(pair, probe, sample, want, report)
            if report.mismatch:
                break
    return report
