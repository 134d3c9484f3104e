"""Samples, then a 1x1 convolution. DeformConv needs opset 19, and TensorRT-RTX has none."""

from ._bilinear import sample
from ._text import FLOAT, Text


def _body() -> str:
    op = Text()
    input, offset, weight, mask, bias = op.inputs("input offset weight mask bias")
    pixels = op.transposed_unless("channels_last", 1, input, [0, 2, 3, 1])
    batch, h, w, channels = (pixels.size(axis) for axis in range(4))
    groups, taps = op.attr("offset_groups"), weight.size(2) * weight.size(3)
    size = offset.size(2), offset.size(3)

    moves = offset.to(FLOAT).reshape(batch, groups, taps, 2, *size)
    rows = taps.range() / weight.size(3)
    positions = []
    for axis, tap in enumerate((rows, taps.range() - rows * weight.size(3))):
        stride, pad, dilation = (
            op.attr(name, "ints").pick(axis) for name in ("strides", "pads", "dilations")
        )
        usual = (tap * dilation).unsqueeze(1, 2) + (size[axis].range() * stride - pad).unsqueeze(
            1 - axis
        )
        positions.append(usual.to(FLOAT) + moves.pick(axis, 3))
    first = batch.range().unsqueeze(1, 2, 3, 4) * (h * w * groups) + groups.range().unsqueeze(
        1, 2, 3
    )
    table = pixels.reshape(batch * h * w * groups, channels / groups)
    scale = mask.reshape(batch, groups, taps, *size)
    samples = sample(table, first, groups, positions[0], positions[1], h, w, scale)

    columns = op("Transpose", op("CastLike", samples, input), perm=[0, 1, 5, 2, 3, 4])
    planes = op(
        "Conv",
        columns.reshape(batch, channels * taps, *size),
        op("Reshape", weight, [0, -1, 1, 1]),
        bias,
        group="int = @groups",
    )
    op.output("output", op.transposed_unless("channels_last", 0, planes, [0, 2, 3, 1]))
    return str(op)


BODY = _body()
