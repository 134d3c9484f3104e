"""Max pooling over the bins of regions. Unlike torchvision, mmcv does not round the regions."""

import torch
from torch import Tensor

from ._outputs import fill
from ._tensors import chunks, expect_shape, widened

# This is the `argmax` of a bin that holds no pixel.
_NOWHERE = -1


def _images(rois: Tensor, batch: int) -> Tensor:
    """Checks the regions and gives the image of each."""
    expect_shape("rois", rois, "K", 5)
    if not rois.isfinite().all():
        raise ValueError("expected finite rois, got NaN or infinity")
    images = rois[:, 0].long()
    if len(outside := images[(images < 0) | (images >= batch)]):
        raise IndexError(f"a RoI names image {int(outside[0])} of a batch of {batch}")
    return images


def _bins(first: Tensor, last: Tensor, scale: float, bins: int, size: int) -> tuple[Tensor, Tensor]:
    """Gives each bin's first pixel and length on one axis. A region includes its last pixel."""
    start = first[:, None] * scale
    extent = (last[:, None] + 1) * scale - start
    # CUDA divides by a Python number through its reciprocal, which would move some bounds.
    step = extent / torch.full_like(extent, bins)
    bounds = torch.arange(bins + 1, device=start.device) * step + start
    low, high = bounds[:, :-1].floor().clamp(0, size), bounds[:, 1:].ceil().clamp(0, size)
    return low.long(), (high - low).long() * (extent > 0)


def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    expect_shape("input", input, "N", "C", "H", "W")
    batch, channels, height, width = input.shape
    images = _images(rois, batch)
    _, x1, y1, x2, y2 = widened("rois", rois).unbind(1)
    top, heights = _bins(y1, y2, spatial_scale, pooled_height, height)
    left, widths = _bins(x1, x2, spatial_scale, pooled_width, width)
    corners = (top[:, :, None] * width + left[:, None]).flatten()
    bases = (images * height * width).repeat_interleave(pooled_height * pooled_width)
    pixels = input.detach().permute(0, 2, 3, 1).flatten(0, 2).contiguous()
    values = pixels.new_zeros(len(corners), channels)
    places = torch.full_like(values, _NOWHERE, dtype=torch.int32)

    # Bins of one size are pooled together, so none is padded.
    grid = torch.arange(height * width, device=input.device).view(height, width)
    sizes, order = (heights[:, :, None] * (width + 1) + widths[:, None]).flatten().sort()
    sizes, counts = sizes.unique_consecutive(return_counts=True)
    for size, group in zip(sizes.tolist(), order.split(counts.tolist()), strict=True):
        window = grid[: size // (width + 1), : size % (width + 1)].flatten()
        if len(window) == 0:
            continue
        for part in chunks(len(group), len(window) * channels):
            bins = group[part]
            values[bins], best = pixels[(bases[bins] + corners[bins])[:, None] + window].max(1)
            places[bins] = (corners[bins, None] + window[best]).int()

    shape = len(rois), pooled_height, pooled_width, channels
    fill("output", output, values.view(shape).permute(0, 3, 1, 2))
    fill("argmax", argmax, places.view(shape).permute(0, 3, 1, 2))


def roi_pool_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    batch, channels, height, width = grad_input.shape
    images = _images(rois, batch)
    expect_shape("grad_output", grad_output, len(rois), channels, pooled_height, pooled_width)
    expect_shape("argmax", argmax, *grad_output.shape)
    grad = widened("grad_output", grad_output)
    # Each plane starts with a spare element, which takes the gradient of the empty bins.
    plane = 1 + height * width
    total = grad.new_zeros(batch, channels, plane)
    starts = (images[:, None] * channels + torch.arange(channels, device=grad.device)) * plane
    for part in chunks(len(rois), channels * pooled_height * pooled_width):
        index = starts[part, :, None, None] + (argmax[part] - _NOWHERE)
        total.view(-1).index_add_(0, index.flatten(), grad[part].flatten())
    fill("grad_input", grad_input, total[:, :, 1:].unflatten(2, (height, width)))


FUNCTIONS = [roi_pool_forward, roi_pool_backward]
