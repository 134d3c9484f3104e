"""Runs an exported file against the PyTorch model that it came from."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import InputError, OpgraftError, VerificationError, summary
from .._onnx.compare import TOLERANCES, difference
from .._onnx.model import interface
from ..runtime._checking.examining import Case, Failure, File, Outcome, examine_file
from ..runtime._placement import WHERE_POSSIBLE, bodies, place
from . import _second_shape
from ._branches import Branch
from ._capture import Captured
from ._library_model import LibraryModel
from ._reference import Reference
from ._report import HOW_IT_RAN, Check, describe_failure

_MOST_BRANCHES, _TRIES_FOR_A_BRANCH = 4, 3

_log = logging.getLogger("opgraft")


class WrongFileError(VerificationError):
    def __init__(
        self, message: str, module: str | None = None, branch: Branch | None = None
    ) -> None:
        """`module` is where the file first goes wrong, and `branch` is why, if they are known."""
        super().__init__(f"{message}; {branch.advice()}" if branch else message)
        self.module, self.branch = module, branch


def _wrong(failure: Failure, kernels: str, case: Case, branch: Branch | None) -> WrongFileError:
    module = failure.tensor.module if failure.tensor else None
    return WrongFileError(describe_failure(failure, kernels, case), module, branch)


class Checker:
    """Runs the model once, for any number of files."""

    def __init__(
        self, captured: Captured, tolerance: float | None, libraries: Sequence[Path]
    ) -> None:
        _log.info("Running the PyTorch model")
        self._reference, self._tolerance = Reference(captured), tolerance
        self._libraries = libraries
        self._notes: list[str] = []
        self._examples: list[tuple[list[Any], list[NDArray[Any]]]] = []
        try:
            self._examples.append((captured.leaves(), self._first_results(captured)))
        except Exception as error:  # the user's forward may raise anything
            raise InputError(f"the model fails on its example inputs: {summary(error)}") from error
        dynamic = _second_shape.is_dynamic(captured)
        if dynamic and (cause := self._add_first_of(_second_shape.candidates(captured))):
            self._notes.append(f"checked at one shape only: {cause}")
        if isinstance(model := captured.reference, LibraryModel):
            _log.info("Comparing the model with its library's own prediction")
            self._notes += [
                captured.call(model.check_against_library, leaves) for leaves, _ in self._examples
            ]
        self._branches: dict[int, Branch] = {}  # by the example that takes the other side
        self._add_other_sides(captured)

    def _first_results(self, captured: Captured) -> list[NDArray[Any]]:
        """The model's usual ones, unless it means a file to give others."""
        usual = self._reference.results(captured.leaves())
        if not captured.runs_as_exported:
            return usual
        exporting = Reference(captured, exporting=True)
        meant = exporting.results(captured.leaves())
        limit = TOLERANCES["float32"] if self._tolerance is None else self._tolerance
        pairs = zip(meant, usual, strict=False)
        if len(meant) == len(usual) and all(difference(*pair)[0] <= limit for pair in pairs):
            return usual
        self._reference = exporting
        self._notes.append(
            "the model gives other results while torch.onnx.is_in_onnx_export() is true, and the "
            "file was checked against those"
        )
        return meant

    def _add_first_of(self, candidates: Iterable[list[Any]]) -> str:
        """The first inputs that the model takes become an example. Says why, if there are none."""
        cause = "the declared ranges allow no other"
        for leaves in candidates:
            try:
                results = self._reference.results(leaves)
            except Exception as error:
                cause = f"the model refused each that was tried ({summary(error)})"
                continue
            if not any(np.isnan(result).any() for result in results):
                self._examples.append((leaves, results))
                return ""
            cause = "the model gave NaN at the others that were tried"
        return cause

    def _add_other_sides(self, captured: Captured) -> None:
        """A side on which the model raises, as after an assertion, needs no check."""
        first_on_each_line = {branch.line: branch for branch in reversed(captured.branches)}
        for branch in reversed(first_on_each_line.values()):
            others = _second_shape.other_side(captured, branch)
            tries = _TRIES_FOR_A_BRANCH if len(self._branches) < _MOST_BRANCHES else 0
            if not (candidates := list(islice(others, tries))):
                self._notes.append(f"one side of a branch was not checked: {branch.advice()}")
            elif not self._add_first_of(candidates):
                self._branches[len(self._examples) - 1] = branch

    def check(self, path: Path) -> tuple[list[Check], list[str]]:
        """Gives the checks that passed, and notes on what they leave out."""
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            return self._check(File(path, Path(scratch), self._libraries))

    def _check(self, file: File) -> tuple[list[Check], list[str]]:
        model, notes = file.skeleton.model, list(self._notes)
        inputs, outputs = interface(model)
        if len(outputs) != (expected := len(self._examples[0][1])):
            raise WrongFileError(f"the file has {len(outputs)} outputs, and the model {expected}")
        cases = [self._reference.case(*example, inputs, outputs) for example in self._examples]
        tolerance = file.tolerance if self._tolerance is None else self._tolerance
        if file.dtype == "bfloat16":
            notes.append(
                "checked on a float32 copy that rounds to bfloat16: ONNX Runtime's CPU provider "
                "lacks bfloat16 operators"
            )
        placed = place(file.skeleton.copy_model(), WHERE_POSSIBLE, "cpu")
        modes = ["none", "all"] if len(bodies(placed)) < len(placed) else ["none"]
        reasons = dict.fromkeys(each.reason for each in placed if each.runs_as == "body")
        notes += [f"not checked with our kernels: {reason}" for reason in reasons]

        checks = []
        for kernels in modes:
            _log.info("Checking the file %s our library", "with" if kernels == "all" else "without")
            for case, outcome in zip(
                cases, self._passing(file, cases, tolerance, kernels), strict=True
            ):
                checks.append(
                    Check(kernels, case.shapes, outcome.error, tolerance, outcome.flipped)
                )
                notes += [note for note in outcome.notes if note not in notes]
        return checks, notes

    def _passing(
        self, file: File, cases: list[Case], tolerance: float, kernels: str
    ) -> list[Outcome]:
        """Raises unless every case passes."""
        try:
            mode = WHERE_POSSIBLE if kernels == "all" else kernels
            outcomes = examine_file(file, cases, self._reference, tolerance, mode)
        except OpgraftError as error:
            named = (b for i, b in self._branches.items() if f"at {cases[i]}," in str(error))
            message = f"the file does not run {HOW_IT_RAN[kernels]}: {error}"
            raise WrongFileError(message, branch=next(named, None)) from error
        if failure := outcomes[-1].failure:
            index = len(outcomes) - 1
            raise _wrong(failure, kernels, cases[index], self._branches.get(index))
        return outcomes
