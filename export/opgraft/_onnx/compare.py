"""How far a result is from its reference."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .tensors import spell

# For a whole model, by its least precise type. Rounding adds up over layers, so these are wider
# than one operator's bounds.
TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "tf32": 5e-3, "float32": 1e-4}


def difference(got: NDArray[Any], want: NDArray[Any]) -> tuple[float, str]:
    """The relative L2 error. It is infinite, with a reason, where no tolerance should pass."""
    if got.shape != want.shape:
        return math.inf, f"has shape {spell(got.shape)} instead of {spell(want.shape)}"
    if want.dtype.kind in "biu":
        wrong = int(np.count_nonzero(got != want))
        return (math.inf, f"differs in {wrong} of {want.size} elements") if wrong else (0.0, "")
    got, want = got.astype(np.float64), want.astype(np.float64)
    if np.isnan(want).any() or np.isnan(got).any():
        return math.inf, "has NaN" + (" in the reference too" if np.isnan(want).any() else "")
    finite = np.isfinite(want)
    if (got[~finite] != want[~finite]).any() or np.isinf(got[finite]).any():
        return math.inf, "has infinities that the reference does not, or lacks some that it has"
    error, size = np.linalg.norm(got[finite] - want[finite]), np.linalg.norm(want[finite])
    return float(error / size if size else error), ""


def past_tolerance(error: float, tolerance: float) -> str:
    return f"is off by {error:.1e}, past the tolerance of {tolerance:g}"


def mention_flips(count: int) -> str:
    """A clause for a report's line, or nothing."""
    ties = "near tie" if count == 1 else "near ties"
    return f"; {count} {ties} fell the other way" if count else ""


def first_difference(
    got: Mapping[str, Any], want: Mapping[str, Any], tolerance: float
) -> tuple[str, str, float]:
    """The first name past the tolerance and how, or empty strings; then the worst error."""
    worst = 0.0
    for name, reference in want.items():
        error, reason = difference(np.asarray(got[name]), np.asarray(reference))
        if error > tolerance:
            return name, reason or past_tolerance(error, tolerance), error
        worst = max(worst, error)
    return "", "", worst
