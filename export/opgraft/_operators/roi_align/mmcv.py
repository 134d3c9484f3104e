"""mmcv's compiled functions, with its argument order and keywords."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._torch.arguments import as_reals, wide
from ...compat.mmcv._outputs import fill
from . import function

_MODES = "max", "avg"  # by mmcv's number


def _attrs(
    size: tuple[int, int], scale: float, ratio: int, aligned: bool, **others: Any
) -> dict[str, Any]:
    attrs = {"output_height": size[0], "output_width": size[1], "spatial_scale": scale}
    sampling = {"sampling_ratio": max(ratio, 0), "aligned": int(aligned), "mode": "avg"}
    return function.as_pyramid({**attrs, **sampling, **others})


def _fill_gradient(
    target: Tensor, grad: Tensor, rois: Tensor, winners: Tensor | None, attrs: dict[str, Any]
) -> None:
    boxes: Any = as_reals(grad, rois)[0]
    size = target.shape[0], *target.shape[2:]
    (found,) = function.gradients(grad.movedim(1, -1), boxes, winners, [size], **attrs)
    fill("grad_input", target, found.movedim(-1, 1))


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    given = (aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned
    mode = _MODES[pool_mode]
    fill("output", output, function.roi_align(input, rois, *given, mode=mode))
    if mode == "max":
        attrs = _attrs(*given, mode=mode)
        y, x = function.argmax(*as_reals(input, rois), [input.movedim(1, -1)], **attrs)
        fill("argmax_y", argmax_y, y.movedim(-1, 1))
        fill("argmax_x", argmax_x, x.movedim(-1, 1))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    size, mode, winners = (aligned_height, aligned_width), _MODES[pool_mode], None
    if mode == "max":
        winners = torch.stack([argmax_y, argmax_x]).movedim(2, -1).to(wide(grad_output.dtype))
    attrs = _attrs(size, spatial_scale, sampling_ratio, aligned, mode=mode)
    _fill_gradient(grad_input, grad_output, rois, winners, attrs)


def roi_align_rotated_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    given = (pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned, clockwise
    fill("output", output, function.roi_align_rotated(input, rois, *given))


def roi_align_rotated_backward(
    grad_output: Tensor,
    rois: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    size = pooled_height, pooled_width
    attrs = _attrs(size, spatial_scale, sampling_ratio, aligned, clockwise=int(clockwise))
    _fill_gradient(grad_input, grad_output, rois, None, attrs)


def turn_orientations(pooled: Tensor, rois: Tensor, count: int, back: bool = False) -> Tensor:
    """Rolls each run of `count` channels by its box's angle. With `back`, gives the transpose."""
    if count < 1 or pooled.shape[1] % count:
        raise ValueError(
            f"expected channels that are a multiple of num_orientations = {count}, "
            f"got {pooled.shape[1]}"
        )
    turns = rois[:, 5, None, None].to(wide(pooled.dtype)) * count / (2 * math.pi)
    whole, orientations = turns.floor(), torch.arange(count, device=rois.device)
    steps = (orientations - orientations[:, None] + whole) % count  # from output to input
    mix = (steps == 0) * (1 - (turns - whole)) + (steps == 1 % count) * (turns - whole)
    planes = pooled.flatten(2).unflatten(1, (pooled.shape[1] // count, count))
    turned: Tensor = (mix.mT if back else mix).unsqueeze(1) @ planes.to(mix.dtype)
    return turned.reshape(pooled.shape).to(pooled.dtype)


def riroi_align_rotated_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    num_samples: int,
    num_orientations: int,
    clockwise: bool,
) -> None:
    given = (pooled_height, pooled_width), spatial_scale, num_samples, False, clockwise
    pooled = function.roi_align_rotated(features, rois, *given)
    fill("output", output, turn_orientations(pooled, rois, num_orientations))


def riroi_align_rotated_backward(
    top_grad: Tensor,
    rois: Tensor,
    bottom_grad: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    num_samples: int,
    num_orientations: int,
    clockwise: bool,
) -> None:
    grad = turn_orientations(top_grad, rois, num_orientations, back=True)
    given = pooled_height, pooled_width, spatial_scale, num_samples, False, clockwise
    roi_align_rotated_backward(grad, rois, bottom_grad, *given)


def deform_roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    settings = (pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma
    given = offset if offset.numel() else None
    fill("output", output, function.deform_roi_pool(input, rois, given, *settings))


def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    if not offset.numel():
        attrs = _attrs((pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned=True)
        _fill_gradient(grad_input, grad_output, rois, None, attrs)
        return
    reals: Any = as_reals(input, rois, offset)
    found = function.deformable_gradients(
        input,
        reals[0],
        reals[1],
        grad_output,
        output_height=pooled_height,
        output_width=pooled_width,
        spatial_scale=spatial_scale,
        sampling_ratio=max(sampling_ratio, 0),
        gamma=gamma,
        channels_last=0,
    )
    fill("grad_input", grad_input, found[0])
    fill("grad_offset", grad_offset, found[1])


FUNCTIONS = [
    deform_roi_pool_forward,
    deform_roi_pool_backward,
    roi_align_forward,
    roi_align_backward,
    roi_align_rotated_forward,
    roi_align_rotated_backward,
    riroi_align_rotated_forward,
    riroi_align_rotated_backward,
]
