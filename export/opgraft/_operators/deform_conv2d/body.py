"""Samples, then a 1x1 convolution. DeformConv needs opset 19, and TensorRT-RTX has none."""

from collections.abc import Sequence

from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from .._scripts import (
    bilinear,
    channels_as_given,
    channels_moved_last,
    count_to,
    dim,
    real,
)


@script()
def _along_one_axis(
    tap: Tensor,
    size: Tensor,
    axis: int,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Where each tap lies in the kernel, as [taps, 1, 1], and where each output's kernel starts."""
    stride = op.Gather(op.Constant(value_ints=strides), axis)
    pad = op.Gather(op.Constant(value_ints=pads), axis)
    dilation = op.Gather(op.Constant(value_ints=dilations), axis)
    return op.Unsqueeze(tap * dilation, [1, 2]), count_to(size) * stride - pad


@script()
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor,
    bias: Tensor,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    channels_last: int,
    offset_groups: int,
) -> Tensor:
    pixels = channels_moved_last(input, channels_last)
    batch = dim(pixels, 0)
    h = dim(pixels, 1)
    w = dim(pixels, 2)
    channels = dim(pixels, 3)
    parts = op.Reshape(offset_groups, [1])
    kernel_width = dim(weight, 3)
    taps = dim(weight, 2) * kernel_width
    size = op.Shape(offset, start=2)

    tap = count_to(taps)
    tap_row = tap / kernel_width
    down, top = _along_one_axis(tap_row, dim(offset, 2), 0, strides, pads, dilations)
    across, left = _along_one_axis(
        tap - tap_row * kernel_width, dim(offset, 3), 1, strides, pads, dilations
    )
    moves = op.Reshape(real(offset), op.Concat(batch, parts, taps, [2], size, axis=0), allowzero=1)
    y = real(down + op.Unsqueeze(top, [1])) + op.Gather(moves, 0, axis=3)
    x = real(across + left) + op.Gather(moves, 1, axis=3)

    image = op.Unsqueeze(count_to(batch), [1, 2, 3, 4])
    first = image * (h * w * parts) + op.Unsqueeze(count_to(parts), [1, 2, 3])
    table = op.Reshape(
        pixels, op.Concat(batch * h * w * parts, channels / parts, axis=0), allowzero=1
    )
    scale = op.Reshape(mask, op.Concat(batch, parts, taps, size, axis=0), allowzero=1)
    samples = op.CastLike(bilinear(table, first, parts, y, x, h, w, scale), input)

    shape = op.Concat(batch, channels * taps, size, axis=0)
    columns = op.Reshape(op.Transpose(samples, perm=[0, 1, 5, 2, 3, 4]), shape, allowzero=1)
    planes = op.Conv(columns, op.Reshape(weight, [0, -1, 1, 1]), bias, group=groups)
    return channels_as_given(planes, channels_last)
