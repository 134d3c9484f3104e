"""mmcv's and mmdeploy's nodes, as ours."""

import numpy as np
from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from ...graph._replacement import Replacement
from .._scripts import real, zero_bias


@script()
def _mask_of_ones(offset: Tensor) -> Tensor:
    return op.Expand(1.0, op.Shape(offset) / [1, 2, 1, 1])


def _deformable(new: Replacement, *inputs: str) -> list[str]:
    if np.size(new.attrs.get("padding", 0)) == 4:  # mmdeploy's spelling
        top, bottom, left, right = new.numbers("padding", 0, 4)
    else:
        top, left, bottom, right = new.numbers("padding", 0, 2) * 2
    return new.ours(
        "deform_conv2d",
        *inputs,
        strides=new.numbers("stride", 1, 2),
        pads=[top, left, bottom, right],
        dilations=new.numbers("dilation", 1, 2),
        groups=new.number("groups", 1),
        channels_last=0,
        offset_groups=new.number("deform_groups", new.number("deformable_groups", 1)),
    )


def _plain(new: Replacement) -> list[str]:
    input, offset, weight = new.required("an input", "an offset", "a weight")
    mask, bias = new.result(_mask_of_ones, offset), new.result(zero_bias, weight)
    return _deformable(new, input, new.result(real, offset), weight, mask, bias)


def _modulated(new: Replacement) -> list[str]:
    input, offset, mask, weight = new.required("an input", "an offset", "a mask", "a weight")
    bias = new.optional(4) or new.result(zero_bias, weight)
    return _deformable(new, input, new.result(real, offset), weight, new.result(real, mask), bias)


CONVERTERS = {"MMCVDeformConv2d": _plain, "MMCVModulatedDeformConv2d": _modulated}
