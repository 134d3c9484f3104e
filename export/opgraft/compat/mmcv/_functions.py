"""mmcv's compiled functions, with its argument order and keywords. Each fills given tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from ... import ops
from ..._native import library
from ...ops._norm_stages import backward_data, backward_sums, moments
from ...ops._norm_training import move_towards


def fill(name: str, target: Tensor, value: Tensor) -> None:
    if target.shape != value.shape:
        raise ValueError(f"expected {name} of shape {list(value.shape)}, got {list(target.shape)}")
    target.copy_(value)


def tin_shift_forward(input: Tensor, shift: Tensor, output: Tensor) -> None:
    fill("output", output, ops.tin_shift(input, shift))


def tin_shift_backward(grad_output: Tensor, shift: Tensor, grad_input: Tensor) -> None:
    fill("grad_input", grad_input, ops.tin_shift(grad_output, -shift))


def _check_positions(rows: Tensor, cols: Tensor, height: int, width: int) -> None:
    """On CUDA the kernels would skip these, where mmcv writes out of bounds."""
    if (
        rows.shape == cols.shape
        and ((rows < 0) | (rows >= height) | (cols < 0) | (cols >= width)).any()
    ):
        raise IndexError(
            f"the mask is active outside the convolution's {height} x {width} output; "
            "mmcv's masked convolution needs padding that keeps the size"
        )


def masked_im2col_forward(
    im: Tensor,
    mask_h_idx: Tensor,
    mask_w_idx: Tensor,
    col: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    height, width = im.shape[-2] + 2 * pad_h - kernel_h + 1, im.shape[-1] + 2 * pad_w - kernel_w + 1
    _check_positions(mask_h_idx, mask_w_idx, height, width)
    kernel, padding = (kernel_h, kernel_w), (pad_h, pad_w)
    fill("col", col, ops.masked_im2col(im, mask_h_idx, mask_w_idx, kernel, padding=padding))


def masked_col2im_forward(
    col: Tensor,
    mask_h_idx: Tensor,
    mask_w_idx: Tensor,
    im: Tensor,
    height: int,
    width: int,
    channels: int,
) -> None:
    """Cells that are not listed keep their values."""
    _check_positions(mask_h_idx, mask_w_idx, height, width)
    if im.shape != (1, channels, height, width) or col.shape[0] != channels:
        raise ValueError(
            f"expected im of shape {[1, channels, height, width]} and col with {channels} rows, "
            f"got {list(im.shape)} and {list(col.shape)}"
        )
    placed, listed = (
        ops.masked_col2im(columns, mask_h_idx, mask_w_idx, (height, width))
        for columns in (col, torch.ones_like(col[:1]))
    )
    im.copy_(torch.where(listed > 0, placed, im))


def sync_bn_forward_mean(input: Tensor, mean: Tensor) -> None:
    fill("mean", mean, moments(input, 0.0, 0, 0)[0])


def sync_bn_forward_var(input: Tensor, mean: Tensor, var: Tensor) -> None:
    """Around the mean that is given, which is that of all ranks."""
    own_mean, own_var, *_ = moments(input, 0.0, 0, 0)
    fill("var", var, own_var + (own_mean - mean).square())


def sync_bn_forward_output(
    input: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    norm: Tensor,
    std: Tensor,
    output: Tensor,
    eps: float,
    momentum: float | Tensor,
    group_size: int,
) -> None:
    fill("output", output, ops.batch_norm(input, mean, var, weight, bias, eps=eps))
    fill("norm", norm, ops.batch_norm(input.to(norm.dtype), mean, var, eps=eps))
    fill("std", std, (var + eps).sqrt())
    if running_mean is not None and running_var is not None:
        count = input.numel() // max(input.shape[1], 1) * group_size
        move_towards(running_mean, mean, momentum)
        move_towards(running_var, var * (count / (count - 1) if count > 1 else 1), momentum)


def _already_normalised(norm: Tensor, grad_output: Tensor) -> tuple[Tensor, ...]:
    zeros = norm.new_zeros(norm.shape[1])
    return norm, grad_output.to(norm.dtype), zeros, zeros + 1


def sync_bn_backward_param(
    grad_output: Tensor, norm: Tensor, grad_weight: Tensor, grad_bias: Tensor
) -> None:
    sums = backward_sums(*_already_normalised(norm, grad_output), None, None, None, 0, 0, 0)
    fill("grad_weight", grad_weight, sums[0])
    fill("grad_bias", grad_bias, sums[1])


def sync_bn_backward_data(
    grad_output: Tensor,
    weight: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    norm: Tensor,
    std: Tensor,
    grad_input: Tensor,
) -> None:
    scale, *sums = (tensor.to(norm.dtype) for tensor in (weight / std, grad_weight, grad_bias))
    stage = (*_already_normalised(norm, grad_output), scale, None, None)
    fill("grad_input", grad_input, backward_data(*stage, *sums, 0, 0, 0)[0])


# Training scripts log these two as they start.
def get_compiler_version() -> str:
    return "opgraft"


def get_compiling_cuda_version() -> str:
    return library().cuda or "not available"


FUNCTIONS: list[Callable[..., object]] = [
    get_compiler_version,
    get_compiling_cuda_version,
    masked_col2im_forward,
    masked_im2col_forward,
    sync_bn_backward_data,
    sync_bn_backward_param,
    sync_bn_forward_mean,
    sync_bn_forward_output,
    sync_bn_forward_var,
    tin_shift_backward,
    tin_shift_forward,
]
