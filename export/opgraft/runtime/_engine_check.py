"""Runs a new engine against the ONNX file that it was built from."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .._errors import OpgraftError, summary
from . import _cuda
from ._compare import TOLERANCES, first_difference
from ._engine_runner import EngineRunner
from ._model import interface, read_model
from ._onnx_runner import OnnxRunner
from ._profile import Profile
from ._runner import spell
from ._samples import Sample, Values, samples
from ._taps import run_as
from ._upcast import narrowest, write_upcast

# The largest shapes are left to `opgraft verify`: on the CPU they can take longer than the build.
_SIZES = ("usual", "smallest")

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class Outcome:
    error: float | None = None  # the worst of any output, where that is a number
    tolerance: float | None = None
    mismatch: str | None = None


def _where(sample: Sample) -> str:
    shapes = ", ".join(f"{name} {spell(array.shape)}" for name, array in sample.feeds.items())
    return f"on random inputs ({shapes})"


def _safe_divisors(model: onnx.ModelProto) -> Values:
    """Ones for each integer input that leads to a divisor.

    Random integers include 0, and ONNX Runtime 1.24 aborts on an integer division by it.
    """
    divisors: set[str] = set()
    for node in reversed(model.graph.node):
        if node.op_type in ("Div", "Mod"):
            divisors.add(node.input[1])
        if node.op_type not in ("Shape", "Size") and not divisors.isdisjoint(node.output):
            divisors.update(filter(None, node.input))
    return {
        info.name: np.ones([1] * len(info.shape or ()), info.dtype)
        for info in interface(model)[0]
        if info.name in divisors and info.dtype.kind in "iu"
    }


class EngineCheck:
    """The file's results. They come first, so that a check that cannot be made wastes no build."""

    def __init__(self, source: Path, profile: Profile, tf32: bool, folder: Path) -> None:
        """Raises OpgraftError if the file gives nothing to compare with. `folder` is scratch."""
        _log.info("Running %s on the CPU, for the check", source)
        model = read_model(source)
        inputs, dtype = interface(model)[0], narrowest(model)
        ones = _safe_divisors(model)
        del model
        self._tolerance = TOLERANCES["tf32" if tf32 and dtype == "float32" else dtype]
        wide = source if dtype == "float32" else write_upcast(source, folder / "reference.onnx")
        reference = OnnxRunner(wide, kernels="none", optimise=False)
        values = {size: {**ones, **sizes} for size, sizes in profile.values_by_size(inputs).items()}
        self._expected: list[tuple[Sample, dict[str, Any]]] = []
        self.notes: list[str] = []
        for sample in samples(inputs, {}, {}, profile.shapes_by_size(), _SIZES, values):
            try:
                self._expected.append((sample, self._results(reference, sample)))
            except OpgraftError as error:
                if not self._expected:
                    raise
                self.notes.append(f"the {sample.size} shapes were not checked, as {error}")

    @staticmethod
    def _results(reference: OnnxRunner, sample: Sample) -> dict[str, Any]:
        results = run_as(reference, sample.feeds)
        for name, array in results.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise OpgraftError(f"the file's own output {name} has NaN {_where(sample)}")
        return results

    def run(self, engine: Path, backend: str) -> Outcome:
        _log.info("Checking the engine")
        worst = 0.0
        try:
            runner = EngineRunner(engine, backend, _cuda.Gpu(None))
            for sample, want in self._expected:
                got = run_as(runner, sample.feeds)
                if missing := [name for name in want if name not in got]:
                    return Outcome(None, self._tolerance, f"the engine has no output {missing[0]}")
                name, reason, error = first_difference(got, want, self._tolerance)
                if name:
                    mismatch = f"the engine's output {name} {reason}, {_where(sample)}"
                    return Outcome(error if np.isfinite(error) else None, self._tolerance, mismatch)
                worst = max(worst, error)
        except OpgraftError as error:
            return Outcome(None, self._tolerance, f"the engine does not run: {summary(error)}")
        return Outcome(worst, self._tolerance)
