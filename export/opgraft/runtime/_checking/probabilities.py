"""How probabilities are compared in 16 bits.

A small probability's relative error is its logit's absolute error. Where no probability is large,
as for a picture with no object in it, that exceeds the tolerance though the logits are well within
it. So probabilities may agree by their logarithms instead, if they are themselves not far off.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._onnx.compare import TOLERANCES, difference
from .skeleton import Skeleton

_SOURCES = ("Softmax", "Sigmoid")
# The first result of each of these holds elements of its first input.
_SELECTIONS = {
    *("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Pad"),
    *("Slice", "Gather", "GatherElements", "GatherND", "ReduceMax", "TopK"),
}
_FARTHEST = 5  # times the tolerance
_SMALLEST = 1e-6  # a fast sigmoid has no relative accuracy below this


def probabilities_in(skeleton: Skeleton) -> set[str]:
    """The tensors that a softmax or a sigmoid gives, and those that are picked from them."""
    found: set[str] = set()
    for node in skeleton.model.graph.node:
        picks = node.op_type in _SELECTIONS and node.input[0] in found
        if not node.domain and (node.op_type in _SOURCES or picks):
            found.add(node.output[0])
    return found


def as_compared(
    got: NDArray[Any], want: NDArray[Any], tolerance: float
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The logarithms where they agree and the values narrowly do not, and else the values."""
    narrowly = tolerance < difference(got, want)[0] <= _FARTHEST * tolerance
    if tolerance < TOLERANCES["float16"] or not narrowly:
        return got, want
    used = want > 0  # not the padding
    ours, theirs = (np.log(each[used].astype(np.float64).clip(_SMALLEST)) for each in (got, want))
    agree = used.any() and difference(ours, theirs)[0] <= tolerance
    return (ours, theirs) if agree else (got, want)
