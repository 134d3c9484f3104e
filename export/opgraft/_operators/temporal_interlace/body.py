from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from .._scripts import INT64, dim, real
from ..tin_shift.body import shifted_runs, table_of_runs

_FURTHEST = 1e9  # in frames, so that an offset fits an integer


@script()
def _interlaced(data: Tensor, offset: Tensor, gate: Tensor) -> Tensor:
    table = table_of_runs(real(data), dim(offset, 1))
    frames = dim(data, 1)
    each_offset = op.Unsqueeze(real(offset), [1])
    whole = op.Floor(each_offset)
    fraction = each_offset - whole
    shift = op.Cast(op.Clip(whole, -_FURTHEST, _FURTHEST), to=INT64)
    near = shifted_runs(table, frames, shift) * op.Unsqueeze(real(gate) * (1.0 - fraction), [3])
    far = shifted_runs(table, frames, shift + 1) * op.Unsqueeze(real(gate) * fraction, [3])
    return op.CastLike(op.Reshape(near + far, op.Shape(data), allowzero=1), data)


@script()
def temporal_interlace(input: Tensor, offset: Tensor, gate: Tensor, channels: int) -> Tensor:
    split = op.Reshape(channels, [1])
    if channels == 0:
        leading = op.Identity(input)
    else:
        leading = op.Slice(input, [0], split, [2])
    mixed = _interlaced(leading, offset, gate)
    if channels == 0:
        output = op.Identity(mixed)
    else:
        output = op.Concat(mixed, op.Slice(input, split, dim(input, 2), [2]), axis=2)
    return output
