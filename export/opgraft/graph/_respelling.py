"""Spells the calls that torch.onnx cannot convert in other ways that give the same result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

aten = torch.ops.aten

_DOUBLINGS_FOR_ANY_LENGTH = 31


def _running_best(
    tensor: Tensor, dim: int, wins: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Each step doubles how far back an element has looked. A NaN wins, as does the later tie."""
    if not tensor.dim():
        return tensor.clone(), torch.zeros_like(tensor, dtype=torch.int64)
    best = tensor.transpose(dim, -1)
    best = best if best.is_floating_point() else best.long()
    length = best.shape[-1]
    places = torch.arange(length, device=tensor.device)
    indices = places.expand_as(best)
    steps = (length - 1).bit_length() if type(length) is int else _DOUBLINGS_FOR_ANY_LENGTH
    for step in range(steps):
        back = (places - (1 << step)).clamp(min=0)
        earlier = best.index_select(-1, back)
        stays = wins(best, earlier)
        if best.is_floating_point():
            stays = stays | best.isnan()
        best = best.where(stays, earlier)
        indices = indices.where(stays, indices.index_select(-1, back))
    return best.to(tensor.dtype).transpose(dim, -1), indices.transpose(dim, -1)


def _cummax(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_best(tensor, dim, torch.ge)


def _cummin(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_best(tensor, dim, torch.le)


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


_SPELLINGS = {
    aten.arange.start: _arange,
    aten.arange.start_step: _arange,
    aten._is_all_true.default: aten.all.default,  # from torch._check_tensor_all
    aten.cummax.default: _cummax,
    aten.cummin.default: _cummin,
    aten.scaled_dot_product_attention.default: _attention,
    aten.view.default: aten.reshape.default,  # as those above may change the strides
}


def respell(module: GraphModule, translated: set[Any]) -> None:
    """Leaves the operators that the user has `translated`."""
    spellings = {
        old: new for old, new in _SPELLINGS.items() if not {old, old.overloadpacket} & translated
    }
    for call in module.graph.nodes:
        call.target = spellings.get(call.target, call.target)
    module.recompile()
