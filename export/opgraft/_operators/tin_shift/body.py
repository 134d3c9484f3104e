from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from .._scripts import INT64, count_to, dim


@script()
def table_of_runs(data: Tensor, groups: Tensor) -> Tensor:
    """A row for each clip, frame and group of `data` [N, T, C, HW], and then a row of zeros."""
    length = dim(data, 2) / groups * dim(data, 3)
    shape = op.Concat(dim(data, 0) * dim(data, 1) * groups, length, axis=0)
    zeros = op.Expand(op.CastLike(0.0, data), op.Concat([1], length, axis=0))
    return op.Concat(op.Reshape(data, shape, allowzero=1), zeros, axis=0)


@script()
def shifted_runs(table: Tensor, frames: Tensor, shift: Tensor) -> Tensor:
    """[N, T, G, run], from frame t - `shift` of the table, for int64 shifts [N, 1, G]."""
    clips = dim(shift, 0)
    groups = dim(shift, 2)
    runs = clips * frames * groups
    run = op.Reshape(count_to(runs), op.Concat(clips, frames, groups, axis=0), allowzero=1)
    t = op.Unsqueeze(count_to(frames), [1])
    inside = (shift <= t) & (shift > t - frames)
    return op.Gather(table, op.Where(inside, run - shift * groups, runs), axis=0)


@script()
def tin_shift(input: Tensor, shift: Tensor) -> Tensor:
    table = table_of_runs(input, dim(shift, 1))
    moved = shifted_runs(table, dim(input, 1), op.Unsqueeze(op.Cast(shift, to=INT64), [1]))
    return op.Reshape(moved, op.Shape(input), allowzero=1)
