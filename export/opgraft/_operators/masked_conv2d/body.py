from collections.abc import Sequence

from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from .._scripts import (
    channels_as_given,
)


@script()
def masked_conv2d(
    input: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    channels_last: int,
) -> Tensor:
    if channels_last == 0:
        planes = op.Identity(input)
    else:
        planes = op.Transpose(input, perm=[0, 3, 1, 2])
    dense = op.Conv(
        planes, weight, bias, strides=strides, pads=pads, dilations=dilations, group=groups
    )
    selected = op.Where(op.Unsqueeze(mask > 0, [1]), dense, op.CastLike(0.0, input))
    return channels_as_given(selected, channels_last)
