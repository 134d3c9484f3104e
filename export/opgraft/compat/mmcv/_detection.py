"""mmcv's compiled detection functions, with its argument order and keywords.

The buffers and `im2col_step` that it passes go unused, and kernel sizes come from the weight.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops import _deform_conv2d, _ms_deform_attn
from ...ops._arguments import wide
from ._functions import fill


def _check_levels(value: Tensor, shapes: Tensor, starts: Tensor) -> None:
    """On CUDA the kernels would skip these, where mmcv reads out of bounds."""
    if value.is_cuda and shapes.dim() == 2 and shapes.shape[:1] == starts.shape:
        sizes = shapes.prod(1)
        if ((shapes < 0).any(1) | (starts < 0) | (starts + sizes > value.shape[1])).any():
            raise IndexError(
                f"levels of {shapes.tolist()} from {starts.tolist()} do not lie inside the "
                f"value's length of {value.shape[1]}"
            )


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    levels = value_spatial_shapes, value_level_start_index
    _check_levels(value, *levels)
    return ops.ms_deform_attn(value, *levels, sampling_locations, attention_weights)


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    levels = value_spatial_shapes.long(), value_level_start_index.long()
    found = _ms_deform_attn.gradients(
        value, *levels, sampling_locations, attention_weights, grad_output
    )
    fill("grad_value", grad_value, found[0])
    fill("grad_sampling_loc", grad_sampling_loc, found[1])
    fill("grad_attn_weight", grad_attn_weight, found[2])


class _Numbers:
    """The numbers that follow a convolution's tensors, whether given by place or by name."""

    def __init__(self, names: str, by_place: tuple[int, ...], by_name: dict[str, int]) -> None:
        self.given = dict(zip(names.split(), by_place, strict=False)) | by_name
        values = [self.given[name] for name in names.split()[2:10]]
        order = -1 if names.startswith("kW") else 1
        strides, pads, dilations = (values[i : i + 2][::order] for i in (0, 2, 4))
        self.settings: list[Any] = [strides, pads * 2, dilations, *values[6:]]


_PLAIN = "kW kH dW dH padW padH dilationW dilationH group deformable_group scale"
_MODULATED = "kernel_h kernel_w stride_h stride_w pad_h pad_w dilation_h dilation_w group "
_MODULATED += "deformable_group with_bias"


def _convolve(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    settings: list[Any],
) -> Tensor:
    output: Tensor = torch.ops.opgraft.deform_conv2d(
        input, offset, weight, mask, bias, *settings[:4], 0, settings[4]
    )
    return output


def _on_the_border(offset: Tensor, weight: Tensor, settings: list[Any]) -> Tensor:
    """Which offsets belong to a sample at exactly row -1 or column -1."""
    strides, pads, dilations = settings[:3]
    moves = offset.unflatten(1, (-1, *weight.shape[2:], 2))  # [N, G, kh, kw, 2, Ho, Wo]

    def to_border(axis: int) -> Tensor:
        """The offset that takes each tap at each output there."""
        taps = torch.arange(weight.shape[2 + axis], device=offset.device) * dilations[axis]
        cells = torch.arange(offset.shape[2 + axis], device=offset.device) * strides[axis]
        return torch.sub(pads[axis] - 1 - taps[:, None], cells)

    def reaches(axis: int, border: Tensor) -> Tensor:
        return torch.eq(moves.select(4, axis).to(wide(offset.dtype)), border)

    found = reaches(0, to_border(0)[:, None, :, None]) | reaches(1, to_border(1)[:, None])
    return found.unsqueeze(4).expand_as(moves).flatten(1, 4)


def _gradients(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    grad: Tensor,
    settings: list[Any],
) -> list[Tensor]:
    grad_input, grad_offset, *rest = _deform_conv2d.gradients(
        input.movedim(1, -1), offset, weight, mask, grad.movedim(1, -1), *settings
    )
    # There mmcv takes the slope outside the image, and our kernel, as torchvision's, that inside.
    grad_offset = grad_offset.masked_fill(_on_the_border(offset, weight, settings), 0)
    return [grad_input.movedim(-1, 1), grad_offset, *rest]


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    *numbers: int,
    **keywords: int,
) -> None:
    settings = _Numbers(_PLAIN, numbers, keywords).settings
    fill("output", output, _convolve(input, offset, weight, None, None, settings))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradInput: Tensor,
    gradOffset: Tensor,
    weight: Tensor,
    columns: Tensor,
    *numbers: int,
    **keywords: int,
) -> None:
    found = _gradients(
        input, offset, weight, None, gradOutput, _Numbers(_PLAIN, numbers, keywords).settings
    )
    fill("gradInput", gradInput, found[0])
    fill("gradOffset", gradOffset, found[1])


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradWeight: Tensor,
    columns: Tensor,
    ones: Tensor,
    *numbers: int,
    **keywords: int,
) -> None:
    """Adds `scale` times the gradient. That does not depend on the weight, so any will do."""
    call = _Numbers(_PLAIN, numbers, keywords)
    found = _gradients(input, offset, gradWeight, None, gradOutput, call.settings)
    gradWeight.add_(found[2], alpha=call.given["scale"])


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *numbers: int,
    **keywords: int,
) -> None:
    call = _Numbers(_MODULATED, numbers, keywords)
    added = bias if call.given["with_bias"] else None
    fill("output", output, _convolve(input, offset, weight, mask, added, call.settings))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *numbers: int,
    **keywords: int,
) -> None:
    call = _Numbers(_MODULATED, numbers, keywords)
    found = _gradients(input, offset, weight, mask, grad_output, call.settings)
    fill("grad_input", grad_input, found[0])
    fill("grad_offset", grad_offset, found[1])
    fill("grad_weight", grad_weight, found[2])
    fill("grad_mask", grad_mask, found[3])
    if call.given["with_bias"]:
        fill("grad_bias", grad_bias, grad_output.sum((0, 2, 3)))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """With an `offset` of 1, a box includes its last pixel."""
    if offset:
        boxes = torch.cat([boxes[:, :2].float(), boxes[:, 2:].float() + offset], 1)
    return ops.nms(boxes, scores, iou_threshold)


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    return ops.nms_rotated(dets[:, :5], scores, iou_threshold, labels if multi_label else None)[1]


def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    overlaps = ops.box_iou_rotated(boxes1, boxes2, "iof" if mode_flag else "iou", aligned)
    fill("ious", ious, overlaps.flatten() if ious.dim() == 1 else overlaps)


FUNCTIONS: list[Callable[..., object]] = [
    box_iou_rotated,
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
    ms_deform_attn_backward,
    ms_deform_attn_forward,
    nms,
    nms_rotated,
]
