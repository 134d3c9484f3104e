"""The operators in plain PyTorch, as users would write them without opgraft."""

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


def make_mask(height: int, width: int, active: float, blobs: bool = False) -> Tensor:
    noise = torch.rand(1, 1, height, width)
    if blobs:
        coarse = torch.rand(1, 1, height // 12 + 2, width // 12 + 2)
        noise = F.interpolate(coarse, (height, width), mode="bicubic")
    ranks = noise.flatten().argsort().argsort().view(1, height, width)
    return ranks < round(active * height * width)
