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


def _backward(saved: Any, grad: Tensor) -> list[Tensor | None]:
    warn_of_atomics("ms_deform_attn", grad)
    value, locations, weights = gradients(*(getattr(saved, name) for name in _INPUTS), grad)
    return [value, None, None, locations, weights]


gradients = define(__name__, "ms_deform_attn_backward")
_attend = define(__name__, "ms_deform_attn", _backward, saves=_INPUTS)


@fx_leaf
def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Multi-scale deformable attention: [B, Q, heads * D] weighted sums of bilinear samples.

    `value` is [B, S, heads, D], and holds L levels along S. `spatial_shapes` [L, 2] gives their
    heights and widths, and `level_start_index` [L] their starts. `sampling_locations` is
    [B, Q, heads, L, P, 2], as (x, y) from 0 to 1, and `attention_weights` is [B, Q, heads, L, P].
    """
    if {spatial_shapes.dtype, level_start_index.dtype} == {torch.int32, torch.int64}:
        spatial_shapes, level_start_index = spatial_shapes.long(), level_start_index.long()
    reals = as_reals(value, sampling_locations, attention_weights)
    output: Tensor = _attend(value, spatial_shapes, level_start_index, *reals)
    return output
