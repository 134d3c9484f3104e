"""Compares two sides' outputs, and lets a decision fall the other way if rounding explains it."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from ..._errors import OpgraftError
from ..._onnx.compare import first_difference
from .decisions import decisions_in
from .following import Guide, follow
from .margins import count_outliers
from .probabilities import as_compared, probabilities_in
from .sessions import Arrays, Executable

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class Verdict:
    error: float
    flipped: int = 0
    output: str = ""
    """The first output that is wrong, if one is."""
    reason: str = ""
    follower: Executable | None = None
    """As it was last run, so that a search inside it meets no flip that was explained."""


def compare(
    got: Arrays,
    want: Arrays,
    tolerance: float,
    decided: Collection[str],
    probabilities: Collection[str] = (),
) -> tuple[str, str, float]:
    """As `first_difference`. An output that follows a decision must hold in every element."""
    ours, theirs = dict(got), dict(want)
    for each in want.keys() & probabilities:
        pair = np.asarray(got[each]), np.asarray(want[each])
        ours[each], theirs[each] = as_compared(*pair, tolerance)
    name, reason, error = first_difference(ours, theirs, tolerance)
    for each in () if name else (each for each in want if each in decided):
        if count := count_outliers(np.asarray(got[each]), np.asarray(want[each]), tolerance):
            return each, f"is far off in {count} of {np.size(want[each])} elements", error
    return name, reason, error


def judge(
    got: Arrays,
    want: Arrays,
    feeds: Arrays,
    tolerance: float,
    follower: Executable,
    guides: Iterable[Guide],
    *,
    reference_follows: bool = False,
) -> Verdict:
    """`follower` gave `got`, or else `want`. `guides` is read only after a decision differs."""
    skeleton, decisions = follower.skeleton, decisions_in(follower.skeleton)
    live = skeleton.downstream(feeds)
    decided = skeleton.downstream(
        name for each in decisions if each.result in live for name in each.node.output
    )
    probabilities = probabilities_in(skeleton)
    name, reason, error = compare(got, want, tolerance, decided, probabilities)
    verdict = Verdict(error, 0, name, reason, follower)
    if not name or name not in decided:
        return verdict
    _log.info("Finding out whether rounding flipped a decision")
    try:
        for followed in filter(None, (follow(follower, feeds, guide) for guide in guides)):
            results = {output: followed.results[output] for output in want}
            subject, reference = (got, results) if reference_follows else (results, want)
            name, reason, error = compare(subject, reference, tolerance, decided, probabilities)
            # Probabilities may be further apart than the tolerance, if their logarithms are not.
            error = max(error, min(followed.moved, tolerance))
            verdict = Verdict(error, followed.flipped, name, reason, followed.executable)
            if not name:
                break
    except OpgraftError as failure:  # the difference then stands unexplained
        _log.info("The decisions could not be compared: %s", failure)
    return verdict
