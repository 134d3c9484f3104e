"""How far a result is from its reference."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._runner import spell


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
