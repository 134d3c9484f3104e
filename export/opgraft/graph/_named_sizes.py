"""Makes the dynamic dimensions that share a name one size, which torch would not know."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch


def _named(given: Any, spec: Any) -> Iterator[tuple[str, Any]]:
    """Each name in `spec` with its size. torch.export has already checked that the two match."""
    if isinstance(spec, str):
        yield spec, given
    elif isinstance(spec, Mapping | Sequence):
        parts = given.shape if isinstance(given, torch.Tensor) else given
        if isinstance(parts, Mapping) and not isinstance(spec, Mapping):
            parts = list(parts.values())
        if isinstance(parts, Mapping | Sequence):
            for key, inner in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
                yield from _named(parts[key], inner) if inner is not None else ()


@contextmanager
def tied_by_name(model: torch.nn.Module, dynamic_shapes: Any) -> Iterator[None]:
    def tie(_: Any, args: Any, kwargs: Any) -> None:
        first: dict[str, Any] = {}
        given = inspect.signature(model.forward).bind(*args, **kwargs).arguments
        for name, size in _named(given, dynamic_shapes):
            # torch records the comparison, and from then on takes the two sizes to be equal.
            if first.setdefault(name, size) != size:
                raise ValueError(f"the dimensions named {name} differ in the example")

    with model.register_forward_pre_hook(tie, prepend=True, with_kwargs=True):
        yield
