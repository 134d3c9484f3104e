"""Lets other libraries' classes be captured as our operators.

An operator's `capture` module names classes by module and name. `FORWARDS` gives an autograd
function a new forward, and `WRAPPERS` wraps that of a module. Both hold only while a model is
captured, so the export is still checked against the library's own code.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._registry import built_in_parts


def _imported(part: Any, table: str) -> Iterator[tuple[Any, Any]]:
    for (module, name), patch in getattr(part, table, {}).items():
        if kind := getattr(sys.modules.get(module), name, None):
            yield kind, patch


@contextmanager
def other_libraries_patched() -> Iterator[None]:
    with ExitStack() as stack:
        for part in built_in_parts("capture"):
            forwards: list[tuple[Any, Any]] = [
                *((kind, staticmethod(new)) for kind, new in _imported(part, "FORWARDS")),
                *((kind, wrap(kind.forward)) for kind, wrap in _imported(part, "WRAPPERS")),
            ]
            for kind, forward in forwards:
                stack.callback(setattr, kind, "forward", vars(kind)["forward"])
                kind.forward = forward
        yield
