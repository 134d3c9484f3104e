"""How far a tensor is from its reference."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._onnx.tensors import spell
from .probabilities import NEGLIGIBLE, Holds, probability_error

Array = NDArray[Any]

# For a whole model, by its least precise type. Rounding adds up over layers, so these are wider
# than one operator's bounds.
TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "tf32": 5e-3, "float32": 1e-4}

_GAP = 10  # values that are this many times smaller than the next are of another kind
_FAINTEST = 1e-6  # of the largest value; anything smaller may be the reference's own rounding
_FEWEST = 8  # elements, in a part that is held to its own size
_OUTLIER = 10  # times the tolerance; a real network's errors have such tails


def relative_l2(got: Array, want: Array) -> float:
    error, size = np.linalg.norm(got - want), np.linalg.norm(want)
    return float(error / size if size else error)


def difference(got: Array, want: Array) -> tuple[float, str]:
    """The relative L2 error. It is infinite, with a reason, where no tolerance should pass."""
    if got.shape != want.shape:
        return math.inf, f"has shape {spell(got.shape)} instead of {spell(want.shape)}"
    if want.dtype.kind in "biuOU":
        wrong = int(np.count_nonzero(got != want))
        return (math.inf, f"differs in {wrong} of {want.size} elements") if wrong else (0.0, "")
    got, want = got.astype(np.float64), want.astype(np.float64)
    if np.isnan(want).any() or np.isnan(got).any():
        return math.inf, "has NaN" + (" in the reference too" if np.isnan(want).any() else "")
    finite = np.isfinite(want)
    if (got[~finite] != want[~finite]).any() or np.isinf(got[finite]).any():
        return math.inf, "has infinities that the reference does not, or lacks some that it has"
    return relative_l2(got[finite], want[finite]), ""


def _without_fill(got: Array, want: Array) -> tuple[Array, Array]:
    """With zeros for the huge value that a mask fills in, which would drown all the others."""
    sizes = np.abs(want)
    filled = np.isinf(want)
    filled |= (got == want) & (sizes == (peak := sizes.max(initial=0, where=~filled)))
    if sizes.max(initial=0, where=~filled) * _GAP > peak:
        filled = np.isinf(want)
    return np.where(filled, 0.0, got), np.where(filled, 0.0, want)


def _errors_of_small_parts(got: Array, want: Array, axis: int) -> Iterator[float]:
    """For each gap in the sizes of the slices along the axis, of all the slices below it."""
    others = tuple(each for each in range(want.ndim) if each != axis)
    peaks, used = np.abs(want).max(others), np.count_nonzero(want, others)
    order = np.argsort(peaks)
    for count in np.flatnonzero(peaks[order[:-1]] * _GAP < peaks[order[1:]]) + 1:
        leading, largest = order[count - 1], order[-1]
        # A slice of mostly zeros is a channel that a ReLU has nearly shut.
        if peaks[leading] > _FAINTEST * peaks[largest] and 2 * used[leading] >= used[largest]:
            ours, theirs = (each.take(order[:count], axis) for each in (got, want))
            # A few quiet channels among many share the others' noise, so they count for less.
            # Slices of zeros, as after a clip, make no kind of one value that lies beside them.
            quiet = np.count_nonzero(peaks[order[:count]])
            weight = np.clip(_OUTLIER * quiet / len(peaks), 1 / _OUTLIER, 1)
            if quiet * theirs.size // count >= _FEWEST:
                yield float(weight * relative_l2(ours, theirs))


def error_in(
    got: Array, want: Array, holds: Holds | None = None, of_one_kind: bool = False
) -> tuple[float, str]:
    """As `difference`, but the worst of the whole and of each part that has smaller values.

    A tensor that is known to be `of_one_kind` has no such parts.
    """
    error, reason = difference(got, want)
    if reason or not error:
        return error, reason
    got, want = _without_fill(*(np.atleast_1d(each).astype(np.float64) for each in (got, want)))
    if holds == "probabilities" or (holds and want.min() >= 0 and want.max() <= 1):
        return probability_error(got, want, [*range(want.ndim)]), ""
    errors = [relative_l2(got, want)]
    for axis in () if of_one_kind else range(want.ndim):
        others = tuple(each for each in range(want.ndim) if each != axis)
        scores = ((want >= 0) & (want <= 1)).all(others)
        if holds and scores.any() and not scores.all():
            pair = got.compress(scores, axis), want.compress(scores, axis)
            errors.append(probability_error(*pair, [axis]))
        else:
            errors += _errors_of_small_parts(got, want, axis)
    return max(errors), ""


def count_outliers(got: Array, want: Array, tolerance: float) -> int:
    """Among thousands of rows, a wrong one hides in the L2 error."""
    if want.dtype.kind in "biuOU":
        return 0
    finite = np.isfinite(want := want.astype(np.float64))
    got, want = got.astype(np.float64)[finite], want[finite]
    usual = np.sqrt(np.mean(want**2)) if want.size else 0
    limit = _OUTLIER * tolerance * np.maximum(np.abs(want), usual or 1)
    return int(np.count_nonzero(np.abs(got - want) > limit))


def is_blank(want: Array, holds: Holds | None = None) -> bool:
    """Whether any number of wrong models would give this too, as when nothing is detected."""
    if not want.size or (holds == "probabilities" and want.max() < NEGLIGIBLE):
        return True
    one_label = want.dtype.kind in "biu" and want.size > 1
    return bool((want == want.flat[0]).all() and (one_label or want.flat[0] in (0, -1)))


def past_tolerance(error: float, tolerance: float) -> str:
    return f"is off by {error:.1e}, past the tolerance of {tolerance:g}"
