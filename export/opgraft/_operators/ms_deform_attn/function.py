from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch.arguments import as_reals, warn_of_atomics
from ..._torch.binding import define
from ..._torch.fx import fx_leaf

_INPUTS = [
    "value",
    "spatial_shapes",
    "level_start_index",
    "sampling_locations",
    "attention_weights",
]


def _input_gradients(
    kernel: Callable[..., Any], saved: Any, grad: Tensor, **attrs: Any
) -> list[Tensor | None]:
    warn_of_atomics("ms_deform_attn", grad)
    value, locations, weights = kernel(*(getattr(saved, name) for name in _INPUTS), grad, **attrs)
    return [value, None, None, locations, weights]


def _backward(saved: Any, grad: Tensor) -> list[Tensor | None]:
    return _input_gradients(gradients, saved, grad)


def _ragged_backward(saved: Any, grad: Tensor) -> list[Tensor | None]:
    return _input_gradients(_ragged_gradients, saved, grad, points=saved.points)


gradients = define(__name__, "ms_deform_attn_backward")
_attend = define(__name__, "ms_deform_attn", _backward, saves=_INPUTS)
_ragged_gradients = define(__name__, "ms_deform_attn_ragged_backward")
_attend_ragged = define(__name__, "ms_deform_attn_ragged", _ragged_backward, saves=_INPUTS)


@fx_leaf
def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    points: Sequence[int] | None = None,
) -> Tensor:
    """Computes multi-scale deformable attention, as weighted sums of bilinear samples.

    The signature is mmcv's, without `im2col_step`.

    Args:
        value: [B, S, heads, D]. It holds the pixels of L levels, one level after another, along S.
        spatial_shapes: [L, 2], the height and width of each level.
        level_start_index: [L], where each level starts along S.
        sampling_locations: [B, Q, heads, L, P, 2], as (x, y) from 0 to 1.
        attention_weights: [B, Q, heads, L, P].
        points: A number of points for each of up to 16 levels, such as [3, 6, 3]. The locations are
            then [B, Q, heads, K, 2] and the weights [B, Q, heads, K], where K is `sum(points)` and
            counts the levels' points in order.

    Returns:
        [B, Q, heads * D].

    Example:
        >>> shapes, starts = torch.tensor([[4, 6], [2, 3]]), torch.tensor([0, 24])
        >>> locations, weights = torch.rand(1, 5, 8, 2, 4, 2), torch.rand(1, 5, 8, 2, 4)
        >>> ops.ms_deform_attn(torch.randn(1, 30, 8, 32), shapes, starts, locations, weights).shape
        torch.Size([1, 5, 256])
    """
    if {spatial_shapes.dtype, level_start_index.dtype} == {torch.int32, torch.int64}:
        spatial_shapes, level_start_index = spatial_shapes.long(), level_start_index.long()
    reals = as_reals(value, sampling_locations, attention_weights)
    inputs = value, spatial_shapes, level_start_index, *reals
    if points is None:
        output: Tensor = _attend(*inputs)
    elif isinstance(points, Sequence) and not isinstance(points, str):
        output = _attend_ragged(*inputs, points=list(points))
    else:
        raise TypeError(f"ms_deform_attn: expected points to be a list of ints, got {points!r}")
    return output
