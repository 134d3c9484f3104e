"""Keeps `len(tensor)` dynamic while a model is captured.

Python makes a plain integer of whatever `__len__` gives, which fixes that size in the graph. So the
files that define the model's classes are lent a `len` that gives the size itself.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


def _length(sized: Any) -> Any:
    is_tensor = isinstance(sized, torch.Tensor) and type(sized).__len__ is torch.Tensor.__len__
    return sized.shape[0] if is_tensor and sized.dim() else len(sized)


@contextmanager
def lengths_stay_dynamic(model: torch.nn.Module) -> Iterator[None]:
    names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    with ExitStack() as stack:
        for name in names.intersection(sys.modules):
            scope = vars(sys.modules[name])
            if name.partition(".")[0] != "torch" and "len" not in scope:  # builtins has its own
                scope["len"] = _length
                stack.callback(scope.pop, "len", None)
        yield
