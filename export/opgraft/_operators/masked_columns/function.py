from typing import Any

import torch
from torch import Tensor

from ..._torch.arguments import IntPair, pair, wide
from ..._torch.binding import define
from ..._torch.fx import fx_leaf


def _cells(saved: Any, height: int, width: int, stride: int) -> tuple[Tensor, Tensor]:
    """Each position's index in rows of `stride` cells, or 0, and whether it is inside the grid."""
    rows, cols = saved.rows.long(), saved.cols.long()
    valid = (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
    return torch.where(valid, rows * stride + cols, 0), valid


def _im2col_backward(saved: Any, grad: Tensor) -> list[Tensor]:
    _, channels, height, width = saved.shapes["input"]
    (kernel_h, kernel_w), (pad_h, pad_w) = saved.kernel_shape, saved.padding
    tall, broad = height + 2 * pad_h, width + 2 * pad_w
    cells, valid = _cells(saved, tall - kernel_h + 1, broad - kernel_w + 1, broad)
    taps = torch.arange(kernel_h * kernel_w, device=grad.device)
    index = ((taps // kernel_w * broad + taps % kernel_w).unsqueeze(1) + cells).flatten()
    shares = torch.where(valid, grad, 0).reshape(channels, index.shape[0]).to(wide(grad.dtype))
    padded = shares.new_zeros(channels, tall * broad).index_add(1, index, shares)
    padded = padded.view(1, channels, tall, broad)
    return [padded.narrow(2, pad_h, height).narrow(3, pad_w, width)]


def _col2im_backward(saved: Any, grad: Tensor) -> list[Tensor]:
    height, width = saved.shapes["grid"]
    cells, valid = _cells(saved, height, width, width)
    # Of repeated positions only the last was kept.
    order = torch.arange(cells.shape[0], device=grad.device)
    last = order.new_full((height * width,), -1)
    last = last.scatter_reduce(0, cells, torch.where(valid, order, -1), "amax")
    return [torch.where(last[cells] == order, grad[0].flatten(1)[:, cells], 0)]


_im2col = define(__name__, "masked_im2col", _im2col_backward, saves=["rows", "cols"])
_col2im = define(__name__, "masked_col2im", _col2im_backward, saves=["rows", "cols"])


@fx_leaf
def masked_im2col(
    input: Tensor, rows: Tensor, cols: Tensor, kernel_size: IntPair, *, padding: IntPair = 0
) -> Tensor:
    """Gathers the patches that a convolution reads at given output positions.

    Args:
        input: [1, C, H, W].
        rows: [K], the row of each position.
        cols: [K], the column of each position.
        kernel_size: The height and width of a patch.
        padding: As for `conv2d`.

    Returns:
        [C * kh * kw, K], with one column for each position.

    Example:
        >>> x = torch.arange(4.0).view(1, 1, 1, 4)
        >>> ops.masked_im2col(x, torch.tensor([0]), torch.tensor([1]), (1, 3)).T
        tensor([[1., 2., 3.]])
    """
    kernel = pair("masked_im2col", "kernel_size", kernel_size)
    pads = pair("masked_im2col", "padding", padding)
    columns: Tensor = _im2col(input, rows, cols, kernel_shape=kernel, padding=pads)
    return columns


@fx_leaf
def masked_col2im(columns: Tensor, rows: Tensor, cols: Tensor, size: IntPair) -> Tensor:
    """Places columns at given positions of an image of zeros.

    Args:
        columns: [C, K].
        rows: [K], the row of each position.
        cols: [K], the column of each position.
        size: The image's height and width.

    Returns:
        [1, C, *size].

    Example:
        >>> ops.masked_col2im(torch.tensor([[7.0]]), torch.tensor([0]), torch.tensor([2]), (1, 3))
        tensor([[[[0., 0., 7.]]]])
    """
    shape = pair("masked_col2im", "size", size)
    if any(type(extent) is int and extent < 0 for extent in shape):
        raise ValueError(f"masked_col2im: expected size to be at least 0, got {size}")
    grid = torch.empty(shape, dtype=torch.int32, device=columns.device)
    image: Tensor = _col2im(columns, rows, cols, grid)
    return image
