"""Compares one run of two models: their outputs, and what enters their decisions."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._onnx.model import names_of
from .._onnx.skeleton import Skeleton
from .comparing import count_outliers, difference, error_in, is_blank, past_tolerance, relative_l2
from .decisions import CASTS, COMPARISONS, STEPS, decisions_in
from .probabilities import LOGITS, probabilities_in
from .watching import Choice, Seen

_SAMPLED = 4096  # elements by which the nearest tensor is chosen
_TELLING_SCORE, _LEAST_WEIGHT = 0.3, 0.1  # the first is a share of the best score
# Translations add and drop such steps, so two of them need not be versions of one.
_ONLY_AS_EVIDENCE = *STEPS, *CASTS, LOGITS
_GAIN_OF_SORTING = 10  # how much nearer it brings two tensors that differ only in their order
_SPREADS = 3  # how much further from the reference a random output may be than its other draws


@dataclass
class Verdict:
    """Whether one run agrees with the reference, and what that showed."""

    error: float = 0.0
    wrong: str = ""
    """The first tensor that is, if any."""
    reason: str = ""
    shown: dict[str, str] = field(default_factory=dict)
    """The tensors that agree and are not blank, each with its name in the reference."""


def sampled_distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    step = first.size // _SAMPLED + 1
    pair = (np.nan_to_num(each.ravel()[::step].astype(np.float32)) for each in (first, second))
    return relative_l2(*(each.astype(np.float64) for each in pair))


def _weights_of_boxes(boxes: NDArray[Any], scores: NDArray[Any] | None) -> Any:
    """A box with next to no score is held loosely. A trained DETR's move by 5% in fp16."""
    if scores is None or scores.shape != boxes.shape[:-1] or not scores.max(initial=0) > 0:
        return 1
    return np.clip(scores / (_TELLING_SCORE * scores.max()), _LEAST_WEIGHT, 1)[..., None]


def _entering(choices: Sequence[Choice]) -> list[tuple[str, str, NDArray[Any]]]:
    """The kind, name and values of each real tensor that enters a decision."""
    found = {(c.kind, n): array for c in choices if c.rounds for n, array in c.inputs.items()}
    return [(*key, array) for key, array in found.items() if array.size > 1]


class Judge:
    """Compares a run with the reference's, by the right measure for each tensor."""

    def __init__(
        self,
        skeleton: Skeleton,
        inputs: Iterable[str],
        tolerance: float,
        random: Collection[str],
        limits: Mapping[str, float],
    ) -> None:
        """`random` has the tensors for which the two sides draw different numbers.

        `limits` has a lower tolerance for some tensors as a whole.
        """
        self.tolerance, self.holds, self._random = tolerance, probabilities_in(skeleton), random
        self.live = skeleton.downstream(inputs)
        decisions = [each for each in decisions_in(skeleton) if each.result in self.live]
        self.decided = skeleton.downstream(
            name for d in decisions for name in names_of(d.node.outputs)
        )
        self._limits = {name: limits[name] for name in limits.keys() - self.decided}
        # Such as the sides of the chosen boxes. A sliver's has the error of its corners, and is
        # neither a probability nor a smaller kind of value.
        compared = {name for d in decisions if d.kind in COMPARISONS for name in d.inputs.values()}
        outputs = names_of(skeleton.model.graph.outputs)
        self._of_one_kind = compared.intersection(self.decided).difference(outputs)

    def _error(self, name: str, ours: NDArray[Any], theirs: NDArray[Any]) -> tuple[float, str]:
        holds = self.holds.get(name)
        error, reason = error_in(ours, theirs, holds, name in self._of_one_kind)
        limit = self._limits.get(name) if holds != "probabilities" else None
        if limit and not reason and (whole := difference(ours, theirs)[0]) > limit:
            return whole, past_tolerance(whole, limit)
        return error, reason

    def __call__(self, got: Seen, want: Seen, spreads: Mapping[str, float]) -> Verdict:
        """`spreads` says how far each random output moves between runs of the reference."""
        verdict = Verdict()
        for name, theirs, error, reason in (
            *self._outputs(got, want, spreads),
            *self._inputs_of_decisions(got.choices or (), want.choices or ()),
        ):
            if reason or error > self.tolerance:
                failure = Verdict(error, name, reason or past_tolerance(error, self.tolerance))
                if name not in self.decided:  # no near tie can explain it
                    return failure
                verdict = verdict if verdict.wrong else failure
            elif not verdict.wrong:
                verdict.error = max(verdict.error, error)
                verdict.shown |= {name: theirs} if theirs else {}
        return verdict

    def _outputs(
        self, got: Seen, want: Seen, spreads: Mapping[str, float]
    ) -> Iterator[tuple[str, str, float, str]]:
        """Each name; the name again unless the output is blank; its error; and any other fault."""
        for name, theirs in want.outputs.items():
            if (ours := got.outputs.get(name)) is None:
                yield name, "", np.inf, "is missing"
            elif name in spreads:
                error, reason = difference(ours.astype(np.float64), theirs.astype(np.float64))
                yield name, name, max(error - _SPREADS * spreads[name], 0), reason
            else:
                if name == "boxes" and ours.shape == theirs.shape:
                    weights = _weights_of_boxes(theirs, want.outputs.get("scores"))
                    ours, theirs = ours * weights, theirs * weights
                error, reason = self._error(name, ours, theirs)
                held_to_each_element = error <= self.tolerance and name in self.decided
                if held_to_each_element and (count := count_outliers(ours, theirs, self.tolerance)):
                    reason = f"is far off in {count} of {theirs.size} elements"
                yield name, "" if is_blank(theirs, self.holds.get(name)) else name, error, reason

    def entering_error(self, name: str, ours: NDArray[Any], theirs: NDArray[Any]) -> float:
        """NaN is how some models say that a candidate is not to be taken."""
        theirs = theirs.reshape(ours.shape)
        both = np.isnan(ours) & np.isnan(theirs)
        error, reason = self._error(name, np.where(both, 0, ours), np.where(both, 0, theirs))
        return np.inf if reason else error

    def _inputs_of_decisions(
        self, got: Sequence[Choice], want: Sequence[Choice]
    ) -> Iterator[tuple[str, str, float, str]]:
        """Tensors pair by their values, as two graphs may split and name their steps differently.

        So one with no match is wrong only if the reference's same kind of decision has one too.
        """
        ours, theirs, alone, paired = _entering(got), _entering(want), [], set()
        for kind, name, array in ours:
            fitting = [each for each in theirs if each[2].size == array.size]
            nearest = min(fitting, key=lambda each: sampled_distance(array, each[2]), default=None)
            if (
                nearest
                and (error := self.entering_error(name, array, nearest[2])) <= self.tolerance
            ):
                paired |= {e[:2] for e in fitting if np.array_equal(e[2], nearest[2], True)}
                blank = is_blank(nearest[2], self.holds.get(name))
                yield name, "" if blank else nearest[1], error, ""
            elif name in self.live and name not in self._random and kind not in _ONLY_AS_EVIDENCE:
                alone.append((kind, name, array))
        for kind, name, array in alone:
            rivals = [
                other
                for their_kind, their_name, other in theirs
                if (their_kind, other.size) == (kind, array.size)
                and (kind, their_name) not in paired
            ]
            if rivals and not any(self._is_reordered(name, array, each) for each in rivals):
                nearest_rival = min(rivals, key=lambda each: sampled_distance(array, each))
                yield name, "", *self._error(name, array, nearest_rival.reshape(array.shape))

    def _is_reordered(self, name: str, ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
        """As in another layout, or after a near tie. Sorting also hides part of any other error."""
        in_order = np.sort(ours, None), np.sort(theirs, None)
        left = sampled_distance(*in_order) * _GAIN_OF_SORTING
        explained = name in self.decided or left <= sampled_distance(ours, theirs)
        return explained and self.entering_error(name, *in_order) <= self.tolerance
