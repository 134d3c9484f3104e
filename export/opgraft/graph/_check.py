"""Runs an exported file against the PyTorch model that it came from."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import InputError, OpgraftError, UnavailableError, VerificationError, summary
from .._libraries import onnxruntime_library
from ..runtime._checking.examining import Case, Failure, File, examine_file
from ..runtime._compare import TOLERANCES
from ..runtime._model import interface, our_nodes
from . import _second_shape
from ._capture import Captured
from ._reference import Reference
from ._report import Check

_HOW = {"none": "on stock ONNX Runtime", "all": "with our kernels"}

_log = logging.getLogger("opgraft")


class WrongFileError(VerificationError):
    def __init__(self, message: str, module: str | None = None) -> None:
        """`module` is where the file first goes wrong, if that is known."""
        super().__init__(message)
        self.module = module


def _wrong(failure: Failure, kernels: str, case: Case) -> WrongFileError:
    tensor = failure.tensor
    if failure.overflows:
        message = f'{tensor} {failure.how}; use precision="bf16", or rescale it'
    else:
        message = f"output {failure.output} {failure.reason}, {_HOW[kernels]} at {case}"
        if tensor:
            message += f"; the first difference is that {tensor} {failure.how}"
    return WrongFileError(message, tensor.module if tensor else None)


class Checker:
    """Runs the model once, for any number of files."""

    def __init__(self, captured: Captured, tolerance: float | None) -> None:
        _log.info("Running the PyTorch model")
        self._reference, self._tolerance = Reference(captured), tolerance
        self._notes: list[str] = []
        self._examples: list[tuple[list[Any], list[NDArray[Any]]]] = []
        try:
            self._examples.append((captured.leaves(), self._reference.results(captured.leaves())))
        except Exception as error:  # the user's forward may raise anything
            raise InputError(f"the model fails on its example inputs: {summary(error)}") from error
        if _second_shape.is_dynamic(captured):
            self._add_second_shape(captured)

    def _add_second_shape(self, captured: Captured) -> None:
        cause = "the declared ranges allow no other"
        for leaves in _second_shape.candidates(captured):
            try:
                results = self._reference.results(leaves)
            except Exception as error:
                cause = f"the model refused each that was tried ({summary(error)})"
                continue
            if not any(np.isnan(result).any() for result in results):
                self._examples.append((leaves, results))
                return
            cause = "the model gave NaN at the others that were tried"
        self._notes.append(f"checked at one shape only: {cause}")

    def check(self, path: Path) -> tuple[list[Check], list[str]]:
        """Gives the checks that passed, and notes on what they leave out."""
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            return self._check(File(path, Path(scratch)))

    def _check(self, file: File) -> tuple[list[Check], list[str]]:
        model, notes = file.skeleton.model, list(self._notes)
        inputs, outputs = interface(model)
        if len(outputs) != (expected := len(self._examples[0][1])):
            raise WrongFileError(f"the file has {len(outputs)} outputs, and the model {expected}")
        cases = [self._reference.case(*example, inputs, outputs) for example in self._examples]
        tolerance = TOLERANCES[file.dtype] if self._tolerance is None else self._tolerance
        if file.dtype == "bfloat16":
            notes.append(
                "checked on a float32 copy that rounds to bfloat16: ONNX Runtime's CPU provider "
                "lacks bfloat16 operators"
            )
        modes = ["none"]
        try:
            if our_nodes(model) and onnxruntime_library():
                modes.append("all")
        except UnavailableError as error:
            notes.append(f"not checked with our kernels: {error}")

        checks = []
        for kernels in modes:
            _log.info("Checking the file %s our library", "with" if kernels == "all" else "without")
            try:
                outcomes = examine_file(file, cases, self._reference, tolerance, kernels)
            except OpgraftError as error:
                raise WrongFileError(f"the file does not run {_HOW[kernels]}: {error}") from error
            for case, outcome in zip(cases, outcomes, strict=False):
                if outcome.failure:
                    raise _wrong(outcome.failure, kernels, case)
                checks.append(
                    Check(kernels, case.shapes, outcome.error, tolerance, outcome.flipped)
                )
                notes += [note for note in outcome.notes if note not in notes]
        return checks, notes
