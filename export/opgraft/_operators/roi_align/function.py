"""RoI align, whose four forms are all pyramids to their gradient, and deformable RoI pool."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch.arguments import (
    IntPair,
    as_reals,
    in_layout_of,
    pair,
    runs_channels_last,
    warn_of_atomics,
)
from ..._torch.binding import define
from ..._torch.fx import fx_leaf

Boxes = Tensor | Sequence[Tensor]

_COMMON = "output_height", "output_width", "sampling_ratio", "aligned", "mode"


def as_pyramid(attrs: dict[str, Any]) -> dict[str, Any]:
    """The attributes of `argmax` and `gradients`, from those of any of the four."""
    return {
        **{name: attrs[name] for name in _COMMON},
        "spatial_scales": attrs.get("spatial_scales") or [attrs["spatial_scale"]],
        "finest_scale": attrs.get("finest_scale", 1.0),
        "box_scale": attrs.get("box_scale", 1.0),
        "clockwise": attrs.get("clockwise", 0),
        "channels_last": 1,
    }


def gradients(
    grad: Tensor, boxes: Tensor, winners: Tensor | None, shapes: Sequence[Any], **attrs: Any
) -> list[Tensor]:
    """Those of levels of [N, H, W] pixels, in the wide type. They and `grad` have channels last."""
    warn_of_atomics("roi_align", grad)
    like = [grad.new_empty(*shape, 0) for shape in shapes]
    return list(_gradients(grad, boxes, winners, like, **attrs))


def _of_levels(saved: Any, grad: Tensor, levels: Sequence[Tensor], shapes: Any) -> list[Tensor]:
    axis = 3 if saved.channels_last else 1
    attrs, winners = as_pyramid(vars(saved)), None
    if saved.mode == "max":
        winners = argmax(saved.boxes, [level.movedim(axis, 3) for level in levels], **attrs)
    sizes = [(*shape[:axis], *shape[axis + 1 :]) for shape in shapes]
    grad = grad if saved.channels_last == 1 else grad.movedim(1, 3)
    found = gradients(grad, saved.boxes, winners, sizes, **attrs)
    return [each.movedim(3, axis) for each in found]


def _backward(saved: Any, grad: Tensor) -> list[Tensor]:
    return _of_levels(saved, grad, [saved.input], [saved.shapes["input"]])


def _pyramid_backward(saved: Any, grad: Tensor) -> list[Any]:
    return [None, _of_levels(saved, grad, saved.features, saved.shapes["features"])]


def deformable_gradients(
    input: Tensor, boxes: Tensor, offset: Tensor, grad: Tensor, **attrs: Any
) -> tuple[Tensor, Tensor]:
    """Those of `input` and `offset`, in the wide type. `attrs` are the operator's."""
    warn_of_atomics("deform_roi_pool", grad)
    axis = 3 if attrs["channels_last"] else 1
    given = input.movedim(axis, 3), boxes, offset, grad.movedim(axis, 3)
    grad_input, grad_offset = _deformable_gradients(*given, **attrs | {"channels_last": 1})
    return grad_input.movedim(3, axis), grad_offset


def _deformable_backward(saved: Any, grad: Tensor) -> list[Tensor | None]:
    names = "output_height", "output_width", "spatial_scale", "sampling_ratio", "gamma"
    attrs = {name: getattr(saved, name) for name in (*names, "channels_last")}
    found = deformable_gradients(saved.input, saved.boxes, saved.offset, grad, **attrs)
    return [found[0], None, found[1]]


_deformable_gradients = define(__name__, "deform_roi_pool_backward")
_deformable = define(
    __name__, "deform_roi_pool", _deformable_backward, saves=["input", "boxes", "offset"]
)
argmax = define(__name__, "roi_align_argmax")
_gradients = define(__name__, "roi_align_backward")
_plain, _rotated = (
    define(__name__, name, _backward, saves=["input", "boxes"])
    for name in ("roi_align", "roi_align_rotated")
)
_pyramid, _rotated_pyramid = (
    define(__name__, name, _pyramid_backward, saves=["boxes", "features"])
    for name in ("pyramid_roi_align", "pyramid_roi_align_rotated")
)


def _with_images(name: str, boxes: Boxes) -> Tensor:
    if isinstance(boxes, Tensor):
        return boxes
    if not boxes or any(each.dim() != 2 for each in boxes):
        raise ValueError(f"{name}: expected a list of boxes to have a matrix for each image")
    numbered = [torch.nn.functional.pad(each, (1, 0), value=i) for i, each in enumerate(boxes)]
    return torch.cat(numbered)


def _pool(
    name: str,
    call: Callable[..., Tensor],
    levels: Sequence[Tensor],
    boxes: Boxes,
    output_size: IntPair,
    sampling_ratio: int,
    *others: Tensor,
    **attrs: Any,
) -> Tensor:
    if not levels or any(level.dim() != 4 for level in levels):
        shapes = [list(level.shape) for level in levels]
        raise ValueError(f"{name}: expected feature maps of shape [N, C, H, W], got {shapes}")
    if not isinstance(boxes, Tensor):  # 16 bits would not hold the number of every image
        boxes = [each if each.itemsize > 2 else each.float() for each in boxes]
    reals = as_reals(levels[0], _with_images(name, boxes), *others)
    last = runs_channels_last(levels[0])
    given = [level.movedim(1, -1) if last else level for level in levels]
    height, width = pair(name, "output_size", output_size)
    output = call(
        *((*reals, given) if "spatial_scales" in attrs else (*given, *reals)),
        output_height=height,
        output_width=width,
        sampling_ratio=max(sampling_ratio, 0),
        channels_last=int(last),
        **attrs,
    )
    return in_layout_of(levels[0], output, last)


@fx_leaf
def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: str = "avg",
) -> Tensor:
    """Cuts each box into bins, and pools bilinear samples in each. The signature is torchvision's.

    Args:
        input: [N, C, H, W].
        boxes: [K, 5] as (image, x1, y1, x2, y2), or a list with a [K, 4] tensor for each image.
            They get no gradient.
        output_size: The number of bins down and across.
        spatial_scale: What turns the boxes' pixels into those of `input`.
        sampling_ratio: The number of samples along each side of a bin. If it is not positive, there
            is one for each pixel.
        aligned: Whether to move the boxes by half a pixel, so that a pixel's value lies at its
            centre.
        mode: "avg" for the mean of a bin's samples, or "max" for the largest.

    Returns:
        [K, C, *output_size].

    Example:
        >>> ramp = torch.arange(4.0).expand(1, 1, 4, 4)
        >>> ops.roi_align(ramp, torch.tensor([[0.0, 0, 0, 4, 4]]), (1, 2), aligned=True)
        tensor([[[[0.5000, 2.5000]]]])
    """
    attrs = {"spatial_scale": spatial_scale, "aligned": int(aligned), "mode": mode}
    return _pool("roi_align", _plain, [input], boxes, output_size, sampling_ratio, **attrs)


@fx_leaf
def roi_align_rotated(
    input: Tensor,
    boxes: Boxes,
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    mode: str = "avg",
) -> Tensor:
    """Computes `roi_align` for rotated boxes. The defaults are mmcv's.

    Args:
        input: [N, C, H, W].
        boxes: [K, 6] as (image, cx, cy, w, h, radians), or a list with a [K, 5] tensor for each
            image.
        output_size: The number of bins down and across.
        spatial_scale: What turns the boxes' pixels into those of `input`.
        sampling_ratio, aligned: As for `roi_align`.
        clockwise: Whether a positive angle turns the x axis towards the y axis.
        mode: "avg" or "max".

    Returns:
        [K, C, *output_size].

    Example:
        >>> boxes = torch.tensor([[0.0, 4, 4, 5, 3, 0.5]])
        >>> ops.roi_align_rotated(torch.randn(1, 4, 8, 8), boxes, 7).shape
        torch.Size([1, 4, 7, 7])
    """
    attrs = {"spatial_scale": spatial_scale, "aligned": int(aligned), "mode": mode}
    attrs["clockwise"] = int(clockwise)
    name = "roi_align_rotated"
    return _pool(name, _rotated, [input], boxes, output_size, sampling_ratio, **attrs)


@fx_leaf
def pyramid_roi_align(
    features: Sequence[Tensor],
    boxes: Boxes,
    output_size: IntPair,
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    aligned: bool = True,
    *,
    finest_scale: float = 56.0,
    box_scale: float = 1.0,
    mode: str = "avg",
    clockwise: bool = False,
) -> Tensor:
    """Pools each box from the level of a feature pyramid that suits its size.

    The defaults are mmdetection's.

    Args:
        features: Up to 8 levels of shape [N, C, H, W], with the finest first.
        boxes: As for `roi_align`, or as for `roi_align_rotated`.
        output_size: The number of bins down and across.
        spatial_scales: For each level, what turns the boxes' pixels into its own.
        sampling_ratio, aligned: As for `roi_align`.
        finest_scale: A box goes to the level
            `floor(log2(sqrt(width * height) / finest_scale + 1e-6))`, or to the nearest that there
            is.
        box_scale: How much a box is enlarged, after its level has been chosen.
        mode: "avg" or "max".
        clockwise: As for `roi_align_rotated`, if the boxes are rotated.

    Returns:
        [K, C, *output_size].

    Example:
        >>> levels = [torch.zeros(1, 1, 64, 64), torch.ones(1, 1, 32, 32)]
        >>> boxes = torch.tensor([[0.0, 8, 8, 40, 40], [0, 8, 8, 200, 200]])
        >>> ops.pyramid_roi_align(levels, boxes, 1, [1 / 4, 1 / 8]).flatten().round()
        tensor([0., 1.])
    """
    if isinstance(boxes, Tensor):
        rotated = boxes.shape[-1:] == (6,)
    else:
        rotated = all(each.shape[-1:] == (5,) for each in boxes)
    return _pool(
        "pyramid_roi_align",
        _rotated_pyramid if rotated else _pyramid,
        features,
        boxes,
        output_size,
        sampling_ratio,
        spatial_scales=list(spatial_scales),
        aligned=int(aligned),
        mode=mode,
        finest_scale=finest_scale,
        box_scale=box_scale,
        **({"clockwise": int(clockwise)} if rotated else {}),
    )


@fx_leaf
def deform_roi_pool(
    input: Tensor,
    boxes: Boxes,
    offset: Tensor | None,
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Computes an aligned `roi_align` in which each bin moves. The signature is mmcv's.

    Args:
        input: [N, C, H, W].
        boxes: As for `roi_align`.
        offset: [K, 2, *output_size], with x before y. With None, no bin moves.
        output_size: The number of bins down and across.
        spatial_scale: What turns the boxes' pixels into those of `input`.
        sampling_ratio: As for `roi_align`.
        gamma: A bin moves by `gamma * offset` times its box's width and height.

    Returns:
        [K, C, *output_size].

    Example:
        >>> boxes, offset = torch.tensor([[0.0, 1, 1, 6, 5]]), torch.randn(1, 2, 3, 3)
        >>> ops.deform_roi_pool(torch.randn(1, 4, 8, 8), boxes, offset, 3).shape
        torch.Size([1, 4, 3, 3])
    """
    if offset is None:
        return roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned=True)
    given = [input], boxes, output_size, sampling_ratio, offset
    return _pool("deform_roi_pool", _deformable, *given, spatial_scale=spatial_scale, gamma=gamma)
