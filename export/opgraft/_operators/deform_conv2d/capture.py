"""mmcv's autograd functions, as our operator."""

from typing import Any

from torch import Tensor

from ..._torch.arguments import pair
from . import function, mmcv


def _deform_conv2d(ctx: Any, input: Tensor, offset: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _modulated_deform_conv2d(ctx, input, offset, None, weight, None, *rest[:3])


def _modulated_deform_conv2d(
    ctx: Any,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *rest: Any,
) -> Tensor:
    stride, padding, dilation = (*rest, *(1, 0, 1)[len(rest) :])[:3]
    if mask is not None:
        steps = (pair("deform_conv2d", "a step", each) for each in (stride, padding, dilation))
        sides = zip(input.shape[2:], weight.shape[2:], *steps, strict=True)
        size = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in sides]
        offset, mask = mmcv.as_mmcv_reads(offset, size), mmcv.as_mmcv_reads(mask, size)
    return function.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


FORWARDS = {
    ("mmcv.ops.deform_conv", "DeformConv2dFunction"): _deform_conv2d,
    ("mmcv.ops.modulated_deform_conv", "ModulatedDeformConv2dFunction"): _modulated_deform_conv2d,
}
