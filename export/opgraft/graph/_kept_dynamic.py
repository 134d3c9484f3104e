"""Keeps a size dynamic through the calls that would fix it while a model is captured.

Python makes a plain integer of whatever `__len__` gives. So the files that define the model's
classes are lent a `len` that gives the size itself. `torch.linspace` takes only a plain number of
steps, and is spelled with `arange`. `torch.as_tensor` would store the example's sizes, with no
warning, and is spelled with `stack`.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree


def _length(sized: Any) -> Any:
    is_tensor = isinstance(sized, torch.Tensor) and type(sized).__len__ is torch.Tensor.__len__
    return sized.shape[0] if is_tensor and sized.dim() else len(sized)


def _linspace(
    start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, device: Any = None
) -> torch.Tensor:
    counts = torch.arange(steps, device=device).to(dtype or torch.get_default_dtype())
    first, last = counts.new_full((), start), counts.new_full((), end)
    return first + counts * ((last - first) / counts.new_full((), steps - 1).clamp(min=1))


def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> torch.Tensor:
    """For sizes and integers, in nested lists."""
    if isinstance(data, list | tuple):
        return torch.stack([_as_tensor(each, dtype, device) for each in data])
    return torch.full((), data, dtype=dtype or torch.int64, device=device)


class _Factories(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.as_tensor and args:
            kinds = set(map(type, pytree.tree_leaves(args[0])))
            if kinds - {int} == {torch.SymInt}:
                return _as_tensor(*args, **kwargs)
        if func is torch.linspace:
            given = dict(zip(("start", "end", "steps"), args, strict=False)) | kwargs
            if (
                isinstance(given.get("steps"), torch.SymInt)
                and given.keys() <= {"start", "end", "steps", "dtype", "device"}
                and given.get("dtype") in (None, torch.float32, torch.float64)
                and not any(isinstance(each, torch.Tensor | complex) for each in given.values())
            ):
                return _linspace(**given)
        return func(*args, **kwargs)


@contextmanager
def sizes_kept_dynamic(model: torch.nn.Module) -> Iterator[None]:
    names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    with ExitStack() as stack, _Factories():
        for name in names.intersection(sys.modules):
            scope = vars(sys.modules[name])
            if name.partition(".")[0] != "torch" and "len" not in scope:  # builtins has its own
                scope["len"] = _length
                stack.callback(scope.pop, "len", None)
        yield
