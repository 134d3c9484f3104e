"""Measures a quantised model against the original, on samples that are kept on disk.

Rounding reorders results, so comparing them slot by slot would say little. The quantised model is
therefore made to take each decision, such as NMS or a top-k, as the original did, and what enters
each decision is compared beside the outputs. A detector also runs freely, for its detections.
"""

import functools
import json
import timeit
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..._backends.placement import WHERE_POSSIBLE
from ..._backends.runner import Runner
from ..._check.comparing import difference, error_in, is_blank
from ..._check.decisions import decisions_in, overridable
from ..._check.probabilities import probabilities_in
from ..._check.subjects import random_nodes, seed_random_nodes
from ..._check.watching import Arrays, in_onnxruntime, run_as
from ..._core.errors import VerificationError, log
from ..._onnx.model import name_of, names_of, with_nested
from ..._onnx.quantized import INT8_ERROR, TENSOR_ERRORS
from ..._onnx.skeleton import Skeleton
from . import detections

DETECTIONS = "the detections"
_FEWEST_CLASSES = 20
_TIMED_RUNS = 6


def save_arrays(path: Path, arrays: Arrays) -> None:
    plain = (each.astype(str) if each.dtype == object else each for each in arrays.values())
    np.savez(path, *plain, names=np.array(list(arrays)))


def load_arrays(path: Path) -> dict[str, Any]:
    with np.load(path) as archive:
        return {str(name): archive[f"arr_{i}"] for i, name in enumerate(archive["names"])}


def start(model: Skeleton, optimise: bool = True) -> Runner:
    if random_nodes(model.model):
        seed_random_nodes((model := model.edited(model.model.clone())).model)
    return in_onnxruntime(model, WHERE_POSSIBLE, optimise=optimise).start()


def _from_here_on(model: Skeleton, first: Collection[str], known: Collection[str]) -> ir.GraphView:
    """The part that these tensors affect. The known tensors that it reads are its inputs."""
    changed, whole = model.downstream(first), model.model.graph
    outputs = [value for value in whole.outputs if value.name in changed]
    needed, nodes = dict.fromkeys(outputs), []
    for node in reversed(whole):
        if any(v in needed and (v.name in changed or v.name not in known) for v in node.outputs):
            nodes.append(node)
            needed |= {v: None for each in with_nested(node) for v in each.inputs if v}
    made = {value for node in nodes for value in node.outputs}
    given = [value for value in needed if value.graph is whole and value not in made]
    return ir.GraphView(
        [value for value in given if not value.is_initializer()],
        outputs,
        nodes=nodes[::-1],
        initializers=[value for value in given if value.is_initializer()],
        opset_imports=whole.opset_imports,
        name="part",
    )


def _alone(part: ir.GraphView, whole: Skeleton) -> Skeleton:
    model, graph = whole.model, part.clone()
    for value in graph.inputs:
        value.shape = None  # what a file declares inside may be wrong
    kept: Any = {"functions": model.functions.values(), "metadata_props": model.metadata_props}
    return whole.edited(ir.Model(graph, ir_version=model.ir_version, **kept))


def _offset_of(values: NDArray[Any]) -> Any:
    """What all of a classifier's logits share, if that is large enough to hide their errors."""
    if values.ndim != 2 or values.shape[1] < _FEWEST_CLASSES:
        return 0
    means = values.mean(1, keepdims=True)
    return np.where(np.abs(means) > 2 * values.std(1, keepdims=True), means, 0)


class Meter:
    """Measures how far quantised copies of a model are from it."""

    def __init__(self, original: Skeleton, samples: Sequence[Path]) -> None:
        """Each sample is a file from `save_arrays`. The original's results are added to it."""
        live = original.downstream(names_of(original.model.graph.inputs))
        self._decisions = [each for each in decisions_in(original) if each.result in live]
        self._original, self._samples = self._overridable(original), samples
        self._outputs = names_of(original.model.graph.outputs)
        self.is_detector = detections.OUTPUTS.issubset(self._outputs)
        holds = probabilities_in(original)
        self._compared = {name: (name, holds.get(name)) for name in self._outputs if name in live}
        places = [(each, position) for each in self._decisions for position in each.inputs]
        for decision, position in places:
            name = decision.inputs[position]
            label = f"{name}, which {decision.node.op_type} reads"
            self._compared[decision.computed_input(position)] = label, holds.get(name)
        self._tensors = {name: name for name in self._outputs if name in live}
        self._tensors |= {
            each.computed_input(position): each.inputs[position] for each, position in places
        }
        self._boxes = {
            "boxes",
            *(d.computed_input(0) for d in self._decisions if d.node.domain and d.selects),
        }
        runner, shown = start(self._original), False
        no_overrides = {each.override(position): np.empty(0) for each, position in places}
        for path in samples:
            results = run_as(runner, (feeds := load_arrays(path)) | no_overrides)
            overrides = {
                each.override(i): results[each.computed_input(i)].ravel() for each, i in places
            }
            save_arrays(path, feeds | overrides)
            wanted = {name: results[name] for name in (*self._outputs, *self._compared)}
            save_arrays(self._expected(path), wanted)
            blank = all(is_blank(results[name]) for name in self._compared)
            shown |= bool(results["count"].any()) if self.is_detector else not blank
        if not shown:
            raise VerificationError(
                "the model finds nothing in the samples that were held out, so its error cannot be "
                "measured; give samples in which it finds something; nothing was written"
            )

    def _expected(self, sample: Path) -> Path:
        return sample.with_suffix(".expected.npz")

    def _overridable(self, model: Skeleton) -> Skeleton:
        return overridable(model, self._decisions) or model

    def _errors_in(
        self, got: Arrays, want: Arrays, typical: bool = False
    ) -> Iterator[tuple[str, float]]:
        for name, (label, holds) in self._compared.items():
            if name in got and want[name].dtype.kind == "f" and got[name].size:
                fits = got[name].shape == want[name].shape
                unknown = fits and np.isnan(want[name])
                ours, theirs = (np.where(unknown, 0, each[name]) for each in (got, want))
                if typical and fits:
                    yield label, detections.typical_error(ours, theirs, name in self._boxes)
                else:
                    offset = _offset_of(theirs) if fits and not holds else 0
                    yield label, error_in(ours - offset, theirs - offset, holds)[0]

    def _runs(self, model: Skeleton) -> Iterator[tuple[Arrays, Arrays]]:
        runner = start(model)
        for path in self._samples:
            yield run_as(runner, load_arrays(path)), load_arrays(self._expected(path))

    def _tensor_errors(self, model: Skeleton) -> dict[str, float]:
        """For each tensor that is compared, the root mean square of its errors on the samples."""
        found = defaultdict(list)
        for got, want in self._runs(self._overridable(model)):
            for label, error in self._errors_in(got, want):
                found[label].append(error)
        return {label: float(np.sqrt(np.mean(np.square(each)))) for label, each in found.items()}

    def for_checks(self, model: Skeleton) -> dict[str, str]:
        """The metadata from which a later check takes its tolerances."""
        worst, wholes = 0.0, defaultdict[str, float](float)
        for got, want in self._runs(self._overridable(model)):
            worst = max([worst, *(error for _, error in self._errors_in(got, want))])
            for key, name in self._tensors.items():
                wholes[name] = max(wholes[name], min(difference(got[key], want[key])[0], 1))
        rounded = {name: round(error, 4) for name, error in wholes.items()}
        return {INT8_ERROR: f"{worst:.3g}", TENSOR_ERRORS: json.dumps(rounded)}

    def errors(self, model: Skeleton) -> dict[str, float]:
        """What the model is judged by. For a detector, those are its detections and their masks."""
        if not self.is_detector:
            return self._tensor_errors(model)
        sums = np.sum([detections.agreement(*pair) for pair in self._runs(model)], 0)
        extras = set(self._outputs) - detections.OUTPUTS
        others = self._tensor_errors(model) if extras else {}
        error = max(float(1 - sums[0] / sums[1]), 0.0)
        return {DETECTIONS: error} | {name: others[name] for name in others if name in extras}

    def speed_up(self, original: Skeleton, model: Skeleton) -> float:
        """On this CPU, from the best of a few runs of each on one sample, in turn."""
        log.info("Timing both files")
        feeds = load_arrays(self._samples[0])
        runs = [functools.partial(run_as, start(each), feeds) for each in (original, model)]
        rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(_TIMED_RUNS)]
        before, after = map(min, zip(*rounds, strict=True))
        return float(before / after)

    def costs(
        self, results: Mapping[str, Collection[str]], quantized: Callable[[Skeleton, str], Skeleton]
    ) -> Iterator[tuple[str, float]]:
        """For each layer, given with its results, the error on one sample if it alone is quantised.

        Only what comes after the layer runs again.
        """
        model, feeds = self._original, load_arrays(self._samples[0])
        known = model.downstream(feeds) & model.types.keys()
        parts = {name: _from_here_on(model, each, known) for name, each in results.items()}
        read = {name_of(value) for part in parts.values() for value in part.inputs}
        exposed, outputs = model.exposing(sorted(read & model.computed.keys()))
        want = run_as(start(exposed, optimise=False), feeds)
        feeds |= {name: want[output] for name, output in outputs.items()}
        for name, part in parts.items():
            got = run_as(start(quantized(_alone(part, model), name), False), feeds) if part else {}
            errors = self._errors_in(got, want, typical=self.is_detector)
            yield name, max((error for _, error in errors), default=0.0)
