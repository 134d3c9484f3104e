"""The operators in plain PyTorch, as users would write them without opgraft."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def tin_shift(input: Tensor, shift: Tensor) -> Tensor:
    n, t, c, p = input.shape
    groups = shift.shape[1]
    source = torch.arange(t, device=input.device)[None, :, None] - shift[:, None, :]
    runs = input.reshape(n, t, groups, c // groups * p)
    moved = runs.gather(1, source.clamp(0, t - 1)[..., None].expand_as(runs))
    return torch.where(((source >= 0) & (source < t))[..., None], moved, 0).reshape(n, t, c, p)


def temporal_interlace(input: Tensor, offset: Tensor, gate: Tensor) -> Tensor:
    n, t, groups = gate.shape
    whole = offset.floor()
    near, far = (tin_shift(input, whole.long() + i).reshape(n, t, groups, -1) for i in (0, 1))
    fraction = (offset - whole)[:, None, :, None]
    blend = gate[..., None] * ((1 - fraction) * near + fraction * far)
    return blend.to(input.dtype).reshape(input.shape)


def norm_add_relu(input: Tensor, residual: Tensor | None, *statistics: Tensor) -> Tensor:
    normalised = F.batch_norm(input, *statistics)
    return F.relu(normalised if residual is None else normalised + residual)


def masked_conv2d(input: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    dense = F.conv2d(input, weight, bias, padding=weight.shape[-1] // 2)
    return torch.where(mask[:, None], dense, 0)


def pyramid(height: int, width: int) -> list[tuple[int, int]]:
    return [(-(-height // 2**level), -(-width // 2**level)) for level in range(4)]


def ms_deform_attn(
    value: Tensor,
    levels: list[tuple[int, int]],
    locations: Tensor,
    weights: Tensor,
    points: list[int] | None = None,
) -> Tensor:
    batch, _, heads, channels = value.shape
    images = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in levels], 2)
    joined = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    grids = joined.split(points, 2) if points else joined.unbind(2)
    samples = [
        F.grid_sample(image.unflatten(2, size), grid, align_corners=False)
        for image, size, grid in zip(images, levels, grids, strict=True)
    ]
    total = (torch.cat(samples, 3) * weights.transpose(1, 2).flatten(0, 1).flatten(2)[:, None]).sum(
        3
    )
    return total.view(batch, heads * channels, -1).transpose(1, 2).contiguous()


def box_iou_rotated(first: Tensor, second: Tensor) -> Tensor:
    """Shapely clips only the pairs that its spatial index finds."""
    import shapely

    def polygons(boxes: Tensor) -> Any:
        x, y, w, h, angle = boxes.cpu().double().T[:, :, None]
        turns = torch.polar(torch.ones_like(angle), angle)
        corners = (
            x
            + 1j * y
            + turns * (w * torch.tensor([1, -1, -1, 1]) + h * torch.tensor([1j, 1j, -1j, -1j])) / 2
        )
        return shapely.polygons(torch.view_as_real(corners).numpy())

    a, b = polygons(first), polygons(second)
    rows, columns = shapely.STRtree(b).query(a)
    common = shapely.area(shapely.intersection(a[rows], b[columns]))
    result = np.zeros((len(a), len(b)))
    result[rows, columns] = common / (shapely.area(a)[rows] + shapely.area(b)[columns] - common)
    return torch.from_numpy(result).to(first)


def make_mask(height: int, width: int, active: float, blobs: bool = False) -> Tensor:
    noise = torch.rand(1, 1, height, width)
    if blobs:
        coarse = torch.rand(1, 1, height // 12 + 2, width // 12 + 2)
        noise = F.interpolate(coarse, (height, width), mode="bicubic")
    ranks = noise.flatten().argsort().argsort().view(1, height, width)
    return ranks < round(active * height * width)


def carafe(features: Tensor, masks: Tensor, size: int, scale: int) -> Tensor:
    """For one group. The output pixels that lie in one input pixel share its patch."""
    n, channels, height, width = features.shape
    patches = F.unfold(features, size, padding=size // 2).view(n, channels, -1, height * width)
    weights = F.pixel_unshuffle(masks, scale).view(n, -1, scale * scale, height * width)
    blocks = torch.einsum("nckp,nksp->ncsp", patches, weights)
    return F.pixel_shuffle(blocks.reshape(n, -1, height, width), scale)


def deform_roi_pool(image: Tensor, boxes: Tensor, offset: Tensor, scale: float) -> Tensor:
    """For one image, two samples along each side of a bin, and samples that stay inside."""
    count, _, bins, _ = offset.shape
    corner, sides = boxes[:, 1:3] * scale, (boxes[:, 3:] - boxes[:, 1:3]) * scale
    steps = (torch.arange(2 * bins, device=image.device) + 0.5) / (2 * bins)
    within = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    moves = offset.repeat_interleave(2, 2).repeat_interleave(2, 3).permute(0, 2, 3, 1)
    points = corner[:, None, None] + sides[:, None, None] * (within + 0.1 * moves)
    x, y = points.unbind(-1)
    grid = 2 * torch.stack([x / image.shape[3], y / image.shape[2]], -1) - 1
    samples = F.grid_sample(
        image, grid.flatten(0, 1)[None], padding_mode="border", align_corners=False
    )
    return F.avg_pool2d(samples, 2).view(-1, count, bins, bins).transpose(0, 1)
