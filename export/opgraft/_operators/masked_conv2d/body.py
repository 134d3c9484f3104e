from collections.abc import Sequence

from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from .._scripts import channels_as_given, channels_moved_second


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
    planes = channels_moved_second(input, channels_last)
    dense = op.Conv(
        planes, weight, bias, strides=strides, pads=pads, dilations=dilations, group=groups
    )
    selected = op.Where(op.Unsqueeze(mask > 0, [1]), dense, op.CastLike(0.0, input))
    return channels_as_given(selected, channels_last)
