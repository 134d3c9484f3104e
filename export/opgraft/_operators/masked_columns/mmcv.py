"""mmcv's compiled functions, with its argument order and keywords."""

import torch
from torch import Tensor

from ...compat.mmcv._outputs import fill
from . import function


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
    fill("col", col, function.masked_im2col(im, mask_h_idx, mask_w_idx, kernel, padding=padding))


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
        function.masked_col2im(columns, mask_h_idx, mask_w_idx, (height, width))
        for columns in (col, torch.ones_like(col[:1]))
    )
    im.copy_(torch.where(listed > 0, placed, im))


FUNCTIONS = [masked_im2col_forward, masked_col2im_forward]
