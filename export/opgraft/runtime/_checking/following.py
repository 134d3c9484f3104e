"""Makes one side's decisions fall as the other's did, by moving their inputs within rounding.

Each decision is still made by the follower's own node. So if the outputs then agree, rounding
explains the whole difference, however the other side's values were found or paired.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._onnx.compare import difference
from .decisions import Decision, decisions_in, steerable
from .margins import toward
from .probabilities import as_compared
from .sessions import Arrays, Choice, Executable, run_as

# Given a decision and the steerable copy's results, the values to feed it, by input position.
Guide = Callable[[Decision, Arrays], Mapping[int, NDArray[Any]]]

_SAMPLED = 4096  # elements by which the nearest tensor is chosen


@dataclass(frozen=True)
class Followed:
    executable: Executable
    """The steerable copy, with the inputs that steer it."""
    results: Arrays
    flipped: int
    moved: float
    """The largest relative L2 change to an input whose values reach a decision's results."""


def as_picks(picks: NDArray[Any], values: NDArray[Any], axis: int) -> NDArray[Any] | None:
    """Indices into `values` along the axis, with that axis last. None if they cannot be that."""
    shape = list(values.shape)
    length, shape[axis] = shape[axis], -1
    if not values.size or not picks.size or picks.size % (values.size // length):
        return None
    if picks.max() >= length or picks.min() < -1:
        return None
    return np.moveaxis(picks.reshape(shape), axis, -1).astype(np.int64)


def ranks(decision: Decision, values: NDArray[Any], picks: NDArray[Any]) -> NDArray[Any]:
    """Values in the same order as these, for TopK, with ties broken in favour of `picks`."""
    axis, sign = decision.attribute("axis", -1), -1 if decision.attribute("largest", 1) else 1
    rows = np.moveaxis(values, axis, -1)
    turn = np.full(rows.shape, picks.shape[-1])
    np.put_along_axis(turn, picks, np.arange(picks.shape[-1]), -1)
    places = np.lexsort((turn, sign * rows)).argsort()
    return np.moveaxis(sign * places, -1, axis).astype(values.dtype)


class Recorded:
    """A guide made of what went into the other side's decisions. Tensors pair by their values."""

    def __init__(
        self, choices: Sequence[Choice], tolerance: float, probabilities: Collection[str] = ()
    ) -> None:
        self._tolerance, self._probabilities = tolerance, probabilities
        self._by_size: dict[int, list[tuple[NDArray[Any], Choice]]] = defaultdict(list)
        for choice in choices:
            for array in choice.inputs:
                self._by_size[array.size].append((array.ravel().astype(np.float64), choice))

    def _nearest(
        self, name: str, own: NDArray[Any], picked: int
    ) -> tuple[NDArray[Any], Choice] | None:
        flat, step = own.ravel(), own.size // _SAMPLED + 1

        def distance(pair: tuple[NDArray[Any], Choice]) -> tuple[float, bool]:
            return difference(flat[::step], pair[0][::step])[0], pair[1].result.size != picked

        best = min(self._by_size[own.size], key=distance, default=None)
        if best is None:
            return None
        compared = flat, best[0]
        if name in self._probabilities:
            compared = as_compared(*compared, self._tolerance)
        if difference(*compared)[0] > self._tolerance:
            return None
        return best[0].reshape(own.shape), best[1]

    def __call__(self, decision: Decision, results: Arrays) -> dict[int, NDArray[Any]]:
        fed, picked = {}, 0 if decision.hidden else results[decision.unsteered].size
        for position, name in decision.inputs.items():
            own = results[decision.own(position)]
            if not (pair := self._nearest(name, own, picked)):
                continue
            other, choice = pair
            fed[position] = toward(own, other, self._tolerance) if choice.rounds else own
            if decision.node.op_type == "TopK":
                picks = as_picks(choice.result, own, decision.attribute("axis", -1))
                if picks is not None:
                    fed[position] = ranks(decision, fed[position], picks)
        return fed


def _changed(first: NDArray[Any], second: NDArray[Any]) -> int:
    shared = min(first.size, second.size)
    different = np.count_nonzero(first.ravel()[:shared] != second.ravel()[:shared])
    return int(different) + abs(first.size - second.size)


def _moved(decisions: list[Decision], results: Arrays, steering: Arrays) -> float:
    """NMS copies the boxes that it is fed, so their error would no longer show in the outputs."""
    pairs = (
        (results[each.own(position)].ravel(), steering[each.fed(position)])
        for each in decisions
        if each.node.domain  # no standard decision passes its inputs on
        for position in each.inputs
    )
    return max((difference(own, fed)[0] for own, fed in pairs if fed.size), default=0.0)


def follow(follower: Executable, feeds: Arrays, guide: Guide) -> Followed | None:
    """One decision's inputs can depend on another's result, so it runs until nothing changes."""
    decisions = decisions_in(follower.skeleton)
    if (skeleton := steerable(follower.skeleton, decisions)) is None:
        return None
    runner = follower.open(skeleton, feeds)
    unsteered = {each.fed(i): np.empty(0) for each in decisions for i in each.inputs}
    steering = unsteered
    for _ in range(len(decisions) + 1):
        results = run_as(runner, {**feeds, **steering})
        wanted = unsteered | {
            decision.fed(position): values.ravel()
            for decision in decisions
            for position, values in guide(decision, results).items()
        }
        if all(np.array_equal(wanted[name], steering[name], equal_nan=True) for name in wanted):
            seen = (each for each in decisions if not each.hidden)
            flipped = sum(_changed(results[d.steered], results[d.unsteered]) for d in seen)
            steered = replace(follower, skeleton=skeleton, extra=steering)
            return Followed(steered, results, flipped, _moved(decisions, results, steering))
        steering = wanted
    return None
