"""Runs a file or an engine on some cases, judges each, and traces the first failure."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._errors import OpgraftError
from ..._onnx.model import our_nodes
from ..._onnx.tensors import spell
from .._cuda import Gpu
from .._runner import Runner
from .decisions import decisions_in
from .fingerprints import Fingerprint
from .following import Guide, Recorded
from .guessing import Guessed
from .judging import Verdict, judge
from .locating import Search
from .probabilities import probabilities_in
from .rounding import first_overflow, narrowest, rounded, tolerance_for, widened
from .sessions import Arrays, Executable, Witness, as_deployed, as_written, run_as
from .skeleton import Skeleton, Tensor

AGREES_INSIDE = "every tensor agrees with the bodies once it is exposed"

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class Case:
    feeds: Arrays
    want: Arrays

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feeds.items()}

    def __str__(self) -> str:
        return ", ".join(f"{name} {spell(shape)}" for name, shape in self.shapes.items())


@dataclass(frozen=True)
class Failure:
    output: str
    reason: str
    tensor: Tensor | None = None
    """The first one that is wrong, if it was found."""
    how: str = ""
    overflows: bool = False
    untraced: str = "that needs the ONNX file"
    """Why no tensor is named."""


@dataclass(frozen=True)
class Outcome:
    error: float = 0.0
    flipped: int = 0
    notes: list[str] = field(default_factory=list)
    failure: Failure | None = None


class File:
    """An ONNX file, with the float32 copies that judging it takes."""

    def __init__(self, path: Path, scratch: Path, libraries: Sequence[Path]) -> None:
        self.skeleton = Skeleton.read(path, scratch, libraries)
        self.dtype = narrowest(self.skeleton.model)
        self.tolerance = tolerance_for(self.skeleton.model)

    @functools.cached_property
    def _wide(self) -> Skeleton:
        return widened(self.skeleton)

    @property
    def as_reference(self) -> Executable:
        return as_written(self._wide)

    def subjects(self, kernels: str, gpu: Gpu | None) -> Iterator[Executable]:
        """Each way of running it that has to be right."""
        if self.dtype != "float32":
            yield as_written(rounded(self.skeleton, self._wide), "none" if gpu else kernels)
        if self.dtype == "float32" or gpu:
            yield as_deployed(self.skeleton, kernels, gpu)
        elif self.dtype == "float16":
            # The CPU provider would compute standard nodes in float32, as the copy has just done.
            # So the file itself need only load, unless it has float16 nodes of ours to try.
            itself = as_written(self.skeleton, kernels)
            if our_nodes(self.skeleton.model):
                yield itself
            else:
                itself.start()


def _traced(
    verdict: Verdict,
    skeleton: Skeleton,
    tolerance: float,
    ours: Callable[[], list[Fingerprint]],
    theirs: Callable[[], list[Fingerprint]],
) -> Failure:
    failure = Failure(verdict.output, verdict.reason)
    _log.info("Looking for the first tensor that differs")
    try:
        found = Search(skeleton, ours(), theirs(), tolerance).first_wrong(verdict.output)
    except OpgraftError as error:  # the failure stands, only less well described
        return replace(failure, untraced=f"the search failed: {error}")
    if found is None:
        return replace(failure, untraced=AGREES_INSIDE)
    how = verdict.reason if found[0] == verdict.output else found[1]
    return replace(failure, tensor=skeleton.computed[found[0]], how=how)


def _judged(
    file: File,
    subject: Executable,
    case: Case,
    got: Arrays,
    reference: Witness | None,
    tolerance: float,
) -> Outcome:
    def guides() -> Iterator[Guide]:
        if reference is None:
            yield Guessed(decisions_in(subject.skeleton), case.want, tolerance)
        else:
            yield Recorded(
                reference.choices(case.feeds), tolerance, probabilities_in(subject.skeleton)
            )

    verdict = judge(got, case.want, case.feeds, tolerance, subject, guides())
    skeleton, overflow = file.skeleton, first_overflow(file.skeleton, got)
    if not verdict.output:
        harmless = [overflow] if overflow else []
        notes = [
            f"{skeleton.computed[name]} {how}, though the outputs are still right"
            for name, how in harmless
        ]
        return Outcome(verdict.error, verdict.flipped, notes)
    failure = Failure(verdict.output, verdict.reason)
    if overflow and verdict.output in skeleton.downstream([overflow[0]]):
        name, how = overflow
        failure = replace(failure, tensor=skeleton.computed[name], how=how, overflows=True)
    elif reference:
        ours = functools.partial((verdict.follower or subject).fingerprints, case.feeds, skeleton)
        theirs = functools.partial(reference.fingerprints, case.feeds)
        failure = _traced(verdict, skeleton, tolerance, ours, theirs)
    return Outcome(verdict.error, failure=failure)


def _results(runner: Runner, case: Case) -> Arrays:
    try:
        return run_as(runner, case.feeds)
    except OpgraftError as error:
        raise type(error)(f"at {case}, {error}") from error


def examine_file(
    file: File,
    cases: Sequence[Case],
    reference: Witness | None,
    tolerance: float,
    kernels: str,
    gpu: Gpu | None = None,
) -> list[Outcome]:
    """One outcome for each case, up to the first that fails.

    `reference` gave the cases' results. It is None where only those are known.
    """
    outcomes = [Outcome()] * len(cases)
    for subject in file.subjects(kernels, gpu):
        runner = subject.start()
        results = [_results(runner, case) for case in cases]
        del runner  # judging may open another
        for index, (case, got) in enumerate(zip(cases, results, strict=True)):
            old, new = outcomes[index], _judged(file, subject, case, got, reference, tolerance)
            if new.failure:
                return [*outcomes[:index], new]
            worst = max(old.error, new.error), max(old.flipped, new.flipped)
            outcomes[index] = Outcome(*worst, old.notes + new.notes)
    return outcomes


def examine_engine(
    source: File,
    case: Case,
    got: Arrays,
    tolerance: float,
    rebuild: Callable[[Skeleton, Arrays], Runner],
    trace: bool,
) -> Outcome:
    """`source` gave the case's results, and the engine gave `got`.

    An engine cannot be looked into, so `rebuild` builds its source again with more outputs.
    """
    reference, rebuilt = source.as_reference, Executable(source.skeleton, rebuild)

    def guides() -> Iterator[Guide]:
        yield Guessed(decisions_in(reference.skeleton), {n: got[n] for n in case.want}, tolerance)
        yield Recorded(rebuilt.choices(case.feeds), tolerance, probabilities_in(reference.skeleton))

    verdict = judge(
        got, case.want, case.feeds, tolerance, reference, guides(), reference_follows=True
    )
    if not verdict.output:
        return Outcome(verdict.error, verdict.flipped)
    if not trace:
        return Outcome(verdict.error, failure=Failure(verdict.output, verdict.reason))
    ours = functools.partial(rebuilt.fingerprints, case.feeds)
    theirs = functools.partial(
        (verdict.follower or reference).fingerprints, case.feeds, source.skeleton
    )
    return Outcome(
        verdict.error, failure=_traced(verdict, source.skeleton, tolerance, ours, theirs)
    )
