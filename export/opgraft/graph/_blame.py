"""Checks a new file, and finds out whether a rewrite is why it is wrong."""

import functools
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from .._errors import OpgraftError, VerificationError
from .._libraries import for_onnxruntime
from ._check import Checker, WrongFileError
from ._report import Check, Finding
from ._writer import Writer, Written

_log = logging.getLogger("opgraft")


def _passes(writer: Writer, checker: Checker, folder: Path, rules: Sequence[str]) -> bool:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        try:
            checker.check(writer.write(Path(scratch, "trial.onnx"), rules).path)
        except OpgraftError:
            return False
    return True


def _nearest(findings: list[Finding], module: str) -> list[Finding]:
    """Those in this module, or else in the smallest one around it that has any."""
    if exact := [each for each in findings if each.module == module]:
        return exact
    while module:
        if inside := [each for each in findings if f"{each.module}.".startswith(f"{module}.")]:
            return inside
        module = module.rpartition(".")[0]
    return findings


def _cause(
    rewrites: list[Finding], module: str | None, passes: Callable[[Sequence[str]], bool]
) -> str:
    _log.info("Exporting with fewer rewrites, to see whether one is the cause")
    if not passes([]):
        return "it fails without the rewrites too"
    rules = list(dict.fromkeys(finding.rule for finding in rewrites))
    failing = (rule for count, rule in enumerate(rules[:-1], 1) if not passes(rules[:count]))
    rule = next(failing, rules[-1])
    suspects = [finding for finding in rewrites if finding.rule == rule]
    suspects = suspects if module is None else _nearest(suspects, module)
    what = f'the rewrite "{suspects[0]}"' if len(suspects) == 1 else f'a "{rule}" rewrite'
    return f"{what} caused it, and the export passes with rewrite=False (--no-rewrite)"


def checked(
    writer: Writer, written: Written, tolerance: float | None, libraries: Sequence[Path]
) -> tuple[list[Check], list[str]]:
    """Gives the checks that passed, and notes on what they leave out. Raises on a mismatch."""
    if written.foreign_nodes and not for_onnxruntime(libraries):
        return [], [
            f"not checked against the model, as ONNX Runtime lacks {written.foreign_nodes}; name "
            "their library with libraries= (--library)"
        ]
    checker = Checker(writer.captured, tolerance, libraries)
    try:
        return checker.check(written.path)
    except WrongFileError as error:
        parts = [str(error)]
        if written.rewrites and not error.branch:
            passes = functools.partial(_passes, writer, checker, written.path.parent)
            parts.append(_cause(written.rewrites, error.module, passes))
        raise VerificationError("; ".join([*parts, "nothing was written"])) from error.__cause__
