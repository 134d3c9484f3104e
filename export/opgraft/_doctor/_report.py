"""The doctor's findings, as data for JSON and as text."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from .. import __version__
from .._errors import OpgraftError
from .._native import library
from . import _machine
from ._results import Outcome, Result
from ._supervisor import describe_gpus, examine

Report = dict[str, Any]


def make_report(backends: Sequence[str], full: bool, timeout: float) -> Report:
    try:
        report: Report = {"version": __version__, "cpu": library().cpu, "cuda": library().cuda}
    except ValueError as error:
        raise OpgraftError(str(error)) from error
    if full:
        driver = {"release": _machine.driver_release(), **describe_gpus(timeout)}
        driver["detail"] = _machine.anonymous(driver["detail"])
        report |= _machine.software() | {"gpus": driver.pop("gpus"), "driver": driver}
    report["backends"] = {name: _row(examine(name, full, timeout), full) for name in backends}
    return report


def _row(outcome: Outcome, full: bool) -> dict[str, Any]:
    if not full:
        return {"status": outcome.status, "detail": outcome.detail}
    results = [
        dataclasses.asdict(result) | {"detail": _machine.anonymous(result.detail)}
        for result in outcome.results
    ]
    detail = _machine.anonymous(outcome.detail)
    return {"status": outcome.status, "detail": detail, "results": results}


def is_healthy(report: Report) -> bool:
    statuses = {row["status"] for row in report["backends"].values()}
    return "available" in statuses and "broken" not in statuses


def _result_lines(results: list[Result]) -> list[str]:
    lines = [str(result) for result in results if not result.ok]
    if built := [result for result in results if result.status == "built"]:
        lines.append(f"{len(built)} built, and not run")
    if passed := [result for result in results if result.status == "passed"]:
        worst: dict[str, float] = {}
        for result in passed:
            worst[result.dtype] = max(worst.get(result.dtype, 0), result.error or 0)
        errors = ", ".join(f"{error:.1e} in {dtype}" for dtype, error in worst.items())
        lines.append(f"{len(passed)} passed, with errors up to {errors}")
    return lines


def as_text(report: Report) -> str:
    lines = [
        f"opgraft {report['version']}: CPU kernels use {report['cpu']}; "
        f"CUDA kernels: {report['cuda'] or 'none, as the build found no nvcc'}"
    ]
    for ordinal, gpu in enumerate(report.get("gpus", [])):
        lines.append(
            f"cuda:{ordinal} is {gpu['name']}, compute capability {gpu['compute_capability']}"
        )
    for name, row in report["backends"].items():
        lines.append(f"{name:17} {row['status']:12} {row['detail']}")
        results = [Result(**result) for result in row.get("results", [])]
        lines += [f"  {line}" for line in _result_lines(results)]
    return "\n".join(lines)
