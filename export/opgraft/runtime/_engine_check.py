"""Runs a new engine against the ONNX file that it was built from."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .._errors import OpgraftError, summary
from .._onnx.compare import TOLERANCES
from .._onnx.model import interface
from . import _cuda
from ._checking.examining import Case, File, examine_engine
from ._checking.sessions import Arrays, run_as
from ._checking.skeleton import Skeleton
from ._engine_runner import EngineRunner
from ._profile import Profile
from ._runner import Runner
from ._samples import Values, samples

# The largest shapes are left to `opgraft verify`: on the CPU they can take longer than the build.
_SIZES = ("usual", "smallest")

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class Outcome:
    error: float | None = None  # the worst of any output, where that is a number
    tolerance: float | None = None
    mismatch: str | None = None
    flipped: int = 0


def rebuilt(
    build: Callable[..., Any], like: EngineRunner, skeleton: Skeleton, feeds: Arrays
) -> Runner:
    """An engine of an edited source, for just these inputs. `build` is `build_engine`."""
    shapes = {
        name: [array.ravel() if name in like.profile.values else array.shape] * 3
        for name, array in feeds.items()
    }
    target = skeleton.folder / "rebuilt.engine"
    build(skeleton.save(), target, shapes=shapes, verify=False, libraries=skeleton.libraries)
    return EngineRunner(target, like.backend, like._gpu, skeleton.libraries, cached=False)


def safe_divisors(model: onnx.ModelProto) -> Values:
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


def case_of(reference: Runner, feeds: Arrays) -> Case:
    case = Case(feeds, run_as(reference, feeds))
    for name, array in case.want.items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise OpgraftError(f"the file's own output {name} has NaN on random inputs ({case})")
    return case


class EngineCheck:
    """The file's results. They come first, so that a check that cannot be made wastes no build."""

    def __init__(
        self, source: Path, profile: Profile, tf32: bool, scratch: Path, libraries: Sequence[Path]
    ) -> None:
        """Raises OpgraftError if the file gives nothing to compare with."""
        _log.info("Running %s on the CPU, for the check", source)
        self._source = file = File(source, scratch, libraries)
        self._tolerance = max(file.tolerance, TOLERANCES["tf32"] if tf32 else 0)
        inputs, ones = interface(file.skeleton.model)[0], safe_divisors(file.skeleton.model)
        values = {size: {**ones, **sizes} for size, sizes in profile.values_by_size(inputs).items()}
        reference = file.as_reference.start()
        self._cases: list[Case] = []
        self.notes: list[str] = []
        for sample in samples(inputs, {}, {}, profile.shapes_by_size(), _SIZES, values):
            try:
                self._cases.append(case_of(reference, sample.feeds))
            except OpgraftError as error:
                if not self._cases:
                    raise
                self.notes.append(f"the {sample.size} shapes were not checked, as {error}")

    def run(self, engine: Path, backend: str, build: Callable[..., Any]) -> Outcome:
        """`build` makes an engine as this one was made."""
        _log.info("Checking the engine")
        worst, flipped, tolerance = 0.0, 0, self._tolerance
        try:
            runner = EngineRunner(
                engine, backend, _cuda.Gpu(None), self._source.skeleton.libraries, cached=False
            )
            rebuild = functools.partial(rebuilt, build, runner)
            for case in self._cases:
                got = run_as(runner, case.feeds)
                if missing := [name for name in case.want if name not in got]:
                    return Outcome(None, tolerance, f"the engine has no output {missing[0]}")
                found = examine_engine(self._source, case, got, tolerance, rebuild, trace=False)
                if failure := found.failure:
                    return Outcome(
                        found.error if np.isfinite(found.error) else None,
                        tolerance,
                        f"the engine's output {failure.output} {failure.reason}, "
                        f"on random inputs ({case})",
                    )
                worst, flipped = max(worst, found.error), flipped + found.flipped
        except OpgraftError as error:
            return Outcome(None, tolerance, f"the engine does not run: {summary(error)}")
        return Outcome(worst, tolerance, flipped=flipped)
