"""Calls of no one kind."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    """torch.onnx traces twice, and attention's strides may differ between the two.

    A view that the first trace chose is then impossible. A copy settles them, and leaves no node.
    """
    result: Tensor = aten.scaled_dot_product_attention.default(*args, **kwargs)
    return result.clone(memory_format=torch.contiguous_format)


def _arange(*bounds: Any, **options: Any) -> Tensor:
    """Without a dtype, torch.onnx takes that of the first bound, and not the widest."""
    if options.get("dtype") is None and any(isinstance(b, float | torch.SymFloat) for b in bounds):
        options["dtype"] = torch.get_default_dtype()
    return torch.arange(*bounds, **options)


def _pieces(tensor: Tensor, sizes: Sequence[int], dim: int) -> list[Any]:
    ends = list(itertools.accumulate(sizes))
    return [aten.slice(tensor, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


def _split(tensor: Tensor, size: int, dim: int = 0) -> Any:
    """For a dynamic size, torch.onnx makes a sequence, on which its optimiser fails."""
    pieces = aten.split.Tensor(tensor, size, dim)
    return pieces if type(size) is int else _pieces(tensor, [size] * len(pieces), dim)


SPELLINGS = {
    aten.split.Tensor: _split,
    aten.arange.start: _arange,
    aten.arange.start_step: _arange,
    aten._is_all_true.default: aten.all.default,  # from torch._check_tensor_all
    aten.scaled_dot_product_attention.default: _attention,
    aten.view.default: aten.reshape.default,  # as the other spellings may change the strides
}
