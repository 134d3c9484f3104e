"""Checks a converted file against the one that it came from."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._errors import OpgraftError, VerificationError
from .._onnx.model import interface, our_nodes, read_model
from .._onnx.tensors import TensorInfo
from ..runtime._checking.examining import Case, File, examine_file
from ..runtime._engine_check import case_of, safe_divisors
from ..runtime._onnx_runner import onnxruntime
from ..runtime._placement import WHERE_POSSIBLE
from ..runtime._samples import Shapes, example_shapes, samples
from ._report import HOW_IT_RAN, Check, describe_failure

_GUESSED_SIDE = 256  # most backbones take it
_ADVICE = "give real inputs with inputs= (--input), or their shapes with shapes= (--shapes)"

_log = logging.getLogger("opgraft")


def _guess(info: TensorInfo) -> list[int]:
    sizes = enumerate(info.shape or ())
    return [s if isinstance(s, int) else _GUESSED_SIDE if axis else 2 for axis, s in sizes]


class Comparison:
    """The reference's results, at the usual shapes and then at the smallest batch."""

    def __init__(self, reference: File, inputs: Mapping[str, Any], shapes: Shapes) -> None:
        model, self._reference = reference.skeleton.model, reference
        declared = interface(model)[0]
        known = {
            "usual": {info.name: _guess(info) for info in declared} | {**example_shapes(model)}
        }
        sizes = "usual", "smallest"
        values = dict.fromkeys(sizes, safe_divisors(model))
        self._samples = samples(declared, inputs, {"usual": shapes}, known, sizes, values)
        self._cases: list[Case] = []

    def why_it_has_no_results(self) -> str:
        """Runs the reference."""
        try:
            runner = self._reference.as_reference.start()
        except OpgraftError as error:
            return str(error)
        cause = ""
        for sample in self._samples:
            try:
                self._cases.append(case_of(runner, sample.feeds))
            except OpgraftError as error:
                cause = cause or f"{error}; {_ADVICE}"
        return "" if self._cases else cause

    def check(self, file: File, tolerance: float) -> tuple[list[Check], list[str]]:
        checks, notes = [], []
        for kernels in ["none", "all"] if our_nodes(file.skeleton.model) else ["none"]:
            how, mode = HOW_IT_RAN[kernels], WHERE_POSSIBLE if kernels == "all" else kernels
            _log.info("Checking the file %s", how)
            try:
                outcomes = examine_file(
                    file, self._cases, self._reference.as_reference, tolerance, mode
                )
            except OpgraftError as error:
                raise VerificationError(
                    f"the new file does not run {how}: {error}; {_ADVICE}; nothing was written"
                ) from error
            for case, outcome in zip(self._cases, outcomes, strict=False):
                if outcome.failure:
                    message = describe_failure(outcome.failure, kernels, case)
                    raise VerificationError(f"{message}; nothing was written")
                checks.append(
                    Check(kernels, case.shapes, outcome.error, tolerance, outcome.flipped)
                )
                notes += outcome.notes
        return checks, list(dict.fromkeys(notes))


def compare(
    path: Path,
    original: Path | None,
    repaired: Path | None,
    scratch: Path,
    inputs: Mapping[str, Any],
    shapes: Shapes,
    tolerance: float | None,
    libraries: Sequence[Path],
) -> tuple[list[Check], list[str]]:
    """`repaired` differs from the original only in its custom nodes, and stands in for it."""
    try:
        onnxruntime()
        interface(read_model(path))
    except OpgraftError as error:
        return [], [f"not checked: {error}"]
    _log.info("Running the original")
    notes, cause = [], "its custom nodes need a library, which libraries= (--library) can name"
    comparison = None
    if original:
        comparison = Comparison(File(original, scratch, libraries), inputs, shapes)
        cause = comparison.why_it_has_no_results()
    if cause:
        notes.append(f"not checked against the original: {cause}")
        comparison = Comparison(File(repaired or path, scratch, ()), inputs, shapes)
        if cause := comparison.why_it_has_no_results():
            return [], [*notes, f"the new file was not run either: {cause}"]
        notes.append("the checks are against the new nodes' own bodies")
    assert comparison is not None
    file = File(path, scratch, ())
    checks, more = comparison.check(file, file.tolerance if tolerance is None else tolerance)
    return checks, notes + more
