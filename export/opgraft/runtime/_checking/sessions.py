"""Runs a model, and looks at the tensors inside it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from .._cuda import Gpu
from .._onnx_runner import OnnxRunner
from .._runner import Runner
from .decisions import decisions_in
from .fingerprints import Fingerprint, fingerprint
from .skeleton import FLOATS, Skeleton

Arrays = Mapping[str, Any]

# Exposed tensors are all held at once, and each batch of them costs a load or a build.
_BYTES_AT_ONCE, _FIRST_BATCH, _LARGEST_BATCH = 1 << 29, 32, 512

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class Choice:
    """One decision as it was made."""

    inputs: list[NDArray[Any]]
    result: NDArray[Any]
    """Empty for a hidden decision."""
    rounds: bool
    """Whether the inputs are reals."""


class Witness(Protocol):
    """A model that shows what happens inside it."""

    def choices(self, feeds: Arrays) -> list[Choice]: ...

    def fingerprints(self, feeds: Arrays) -> list[Fingerprint]: ...


def run_as(runner: Runner, feeds: Arrays) -> dict[str, Any]:
    """Runs on inputs converted to the runner's own dtypes, as for a float32 copy."""
    return runner.run(
        {i.name: np.asarray(feeds[i.name]).astype(i.dtype, copy=False) for i in runner.inputs}
    )


@dataclass(frozen=True)
class Executable:
    skeleton: Skeleton
    open: Callable[[Skeleton, Arrays], Runner]
    """Loads this skeleton or an edited copy, to run on such inputs."""
    extra: Arrays = field(default_factory=dict)
    """Inputs beyond the model's own."""

    def start(self) -> Runner:
        return self.open(self.skeleton, {})

    def _look(self, feeds: Arrays, names: Sequence[str]) -> dict[str, Any]:
        feeds = {**feeds, **self.extra}
        skeleton, outputs = self.skeleton.exposing(names)
        results = run_as(self.open(skeleton, feeds), feeds)
        return {name: np.asarray(results[output]) for name, output in outputs.items()}

    def choices(self, feeds: Arrays) -> list[Choice]:
        decisions, types = decisions_in(self.skeleton), self.skeleton.types
        names = [name for each in decisions for name in each.inputs.values()]
        names += [each.result for each in decisions if not each.hidden]
        seen = self._look(feeds, names) if names else {}
        return [
            Choice(
                [seen[name] for name in each.inputs.values()],
                np.empty(0) if each.hidden else seen[each.result],
                all(types[name] in FLOATS for name in each.inputs.values()),
            )
            for each in decisions
        ]

    def fingerprints(self, feeds: Arrays, of: Skeleton | None = None) -> list[Fingerprint]:
        """Of the tensors that depend on the inputs' values, in `of` if this is an edited copy."""
        source = of or self.skeleton
        live = source.downstream(feeds)
        tensors = [
            tensor
            for name, tensor in source.computed.items()
            if name in live and self.skeleton.types.get(name) not in (None, TensorProto.STRING)
        ]
        found: list[Fingerprint] = []
        count = _FIRST_BATCH
        while batch := tensors[len(found) : len(found) + count]:
            _log.info("Reading tensor %d of %d", len(found) + 1, len(tensors))
            seen = self._look(feeds, [tensor.name for tensor in batch])
            found += [fingerprint(each.name, each.module, seen[each.name]) for each in batch]
            size = sum(array.nbytes for array in seen.values()) + 1
            count = min(count * _BYTES_AT_ONCE // size + 1, 4 * count, _LARGEST_BATCH)
            del seen
        return found


def as_deployed(skeleton: Skeleton, kernels: str, gpu: Gpu | None) -> Executable:
    def open_session(each: Skeleton, _: Arrays) -> Runner:
        return OnnxRunner(
            each.copy_model(),
            gpu,
            kernels,
            tf32=False,
            folder=each.folder,
            libraries=each.libraries,
        )

    return Executable(skeleton, open_session)


def as_written(skeleton: Skeleton, kernels: str = "none") -> Executable:
    """On the CPU, node by node, with no optimisation."""

    def open_session(each: Skeleton, _: Arrays) -> Runner:
        return OnnxRunner(
            each.copy_model(),
            kernels=kernels,
            folder=each.folder,
            optimise=False,
            libraries=each.libraries,
        )

    return Executable(skeleton, open_session)
