"""Measures a quantised model against the original, on samples that are kept on disk.

Rounding reorders a detector's results, so comparing its outputs slot by slot would say little.
The quantised model is therefore made to take each decision, such as NMS or a top-k, as the
original did. What goes into each decision is compared too, beside the outputs that are reals.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime._checking.decisions import decisions_in, steerable
from ...runtime._checking.sessions import Arrays, as_deployed, as_written, run_as
from ...runtime._checking.skeleton import FLOATS, Skeleton
from ...runtime._placement import WHERE_POSSIBLE
from ...runtime._runner import Runner

_MASKED = 1e30  # a value past this stands for an infinity


def save_arrays(path: Path, arrays: Arrays) -> None:
    np.savez(path, *arrays.values(), names=np.array(list(arrays)))


def _load_arrays(path: Path) -> dict[str, Any]:
    with np.load(path) as archive:
        return {str(name): archive[f"arr_{i}"] for i, name in enumerate(archive["names"])}


def _squares(got: Any, want: Any) -> tuple[float, float]:
    """The sums of the squares of the error, and of the reference."""
    if got.shape != want.shape:
        return np.inf, 1.0
    used = np.abs(want) < _MASKED
    ours, theirs = got[used].astype(np.float64), want[used].astype(np.float64)
    return float(np.nan_to_num(np.square(ours - theirs).sum(), nan=np.inf)), float(theirs @ theirs)


class Meter:
    def __init__(self, original: Skeleton, samples: Sequence[Path]) -> None:
        """Each sample is a file from `save_arrays`. The original's results are added to it."""
        live = original.downstream(value.name for value in original.model.graph.input)
        self._decisions = [each for each in decisions_in(original) if each.result in live]
        self._samples = samples
        outputs = (value.name for value in original.model.graph.output)
        self._labels = {name: name for name in outputs if original.types.get(name) in FLOATS}
        places = [(each, position) for each in self._decisions for position in each.inputs]
        for decision, position in places:
            label = f"{decision.inputs[position]}, which {decision.node.op_type} reads"
            self._labels[decision.own(position)] = label
        runner = self._open(original, optimised=True)
        unsteered = {each.fed(position): np.empty(0) for each, position in places}
        for path in samples:
            feeds = _load_arrays(path)
            results = run_as(runner, feeds | unsteered)
            steering = {each.fed(i): results[each.own(i)].ravel() for each, i in places}
            save_arrays(path, feeds | steering)
            save_arrays(self._expected(path), {name: results[name] for name in self._labels})

    def _expected(self, sample: Path) -> Path:
        return sample.with_suffix(".expected.npz")

    def _open(self, model: Skeleton, optimised: bool) -> Runner:
        steered = steerable(model, self._decisions) or model
        if optimised:
            return as_deployed(steered, WHERE_POSSIBLE, None).start()
        return as_written(steered, WHERE_POSSIBLE).start()

    def _errors(self, runner: Runner, samples: Sequence[Path]) -> dict[str, float]:
        sums: dict[str, Any] = defaultdict(lambda: np.zeros(2))
        for path in samples:
            results = run_as(runner, _load_arrays(path))
            for name, want in _load_arrays(self._expected(path)).items():
                sums[self._labels[name]] += _squares(results[name], want)
        return {label: float(np.sqrt(error / (size or 1))) for label, (error, size) in sums.items()}

    def errors(self, model: Skeleton) -> dict[str, float]:
        """The relative L2 error of each tensor that is compared, over all the samples."""
        return self._errors(self._open(model, optimised=True), self._samples)

    def quick_error(self, model: Skeleton) -> float:
        """The largest of those on one sample, from a session that loads quickly."""
        errors = self._errors(self._open(model, optimised=False), self._samples[:1])
        return max(errors.values(), default=0.0)
