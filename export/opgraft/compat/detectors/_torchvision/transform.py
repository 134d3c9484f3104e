"""How torchvision turns pictures into a backbone's input."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from ...._errors import InputError
from .._adapters import register

TRANSFORM = "torchvision transform"


@dataclass(frozen=True)
class Batch:
    tensor: Tensor
    """Normalised, resized and padded."""
    size: tuple[int, int]
    """The height and width before padding."""
    longest: int
    """A number that neither side exceeds, whatever the input's size."""

    def clip(self, boxes: Tensor) -> Tensor:
        return boxes.clamp(min=0).minimum(far_corner(self.size, boxes).repeat(2))


def far_corner(size: tuple[int, int], like: Tensor) -> Tensor:
    """The x and y of a height and a width, which may be symbolic."""
    return torch.cat([like.new_full((1,), side) for side in reversed(size)])


def _resized_size(transform: GeneralizedRCNNTransform, height: int, width: int) -> tuple[int, int]:
    if transform.fixed_size is not None:
        return transform.fixed_size[1], transform.fixed_size[0]
    if isinstance(height, torch.SymInt) or isinstance(width, torch.SymInt):
        raise InputError("dynamic")
    short, long = sorted((height, width))
    scale = min(transform.min_size[-1] / short, transform.max_size / long)
    return int(height * scale), int(width * scale)


@register(
    GeneralizedRCNNTransform,
    part=TRANSFORM,
    replaces=("forward", "normalize", "resize", "batch_images", "max_by_axis", "postprocess"),
)
def _prepare(transform: GeneralizedRCNNTransform, images: Tensor) -> Batch:
    mean, std = (
        torch.as_tensor(each, dtype=images.dtype, device=images.device).reshape(-1, 1, 1)
        for each in (transform.image_mean, transform.image_std)
    )
    height, width = size = _resized_size(transform, images.shape[2], images.shape[3])
    resized = functional.interpolate((images - mean) / std, size, mode="bilinear")
    step = transform.size_divisible
    padded = functional.pad(resized, (0, -width % step, 0, -height % step))
    return Batch(padded, size, max(size))
