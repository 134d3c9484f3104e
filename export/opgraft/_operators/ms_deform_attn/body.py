from collections.abc import Sequence

from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from .._scripts import INT64, bilinear, count_to, dim, real


@script()
def _levels(value: Tensor, shapes: Tensor, starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Heights, widths and starts, each [L, 1]. A level that is not inside the value has no rows."""
    length = dim(value, 1)
    sizes = op.Cast(shapes, to=INT64)
    stated_h = op.Gather(sizes, [0], axis=1)
    w = op.Gather(sizes, [1], axis=1)
    start = op.Unsqueeze(op.Cast(starts, to=INT64), [1])
    bounded = (op.Min(stated_h, w, start) >= 0) & (op.Max(stated_h, w, start) <= length)
    h = op.Where(bounded & (start + stated_h * w <= length), stated_h, 0)
    return h, w, start


@script()
def _attend(
    value: Tensor,
    h: Tensor,
    w: Tensor,
    start: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """`h`, `w` and `start` broadcast to [L, P]."""
    batch = dim(value, 0)
    length = dim(value, 1)
    heads = dim(value, 2)
    channels = dim(value, 3)
    locations = real(sampling_locations)
    x = op.Gather(locations, 0, axis=5) * real(w) - 0.5
    y = op.Gather(locations, 1, axis=5) * real(h) - 0.5
    image = op.Unsqueeze(count_to(batch), [1, 2, 3, 4])
    first = (image * length + start) * heads + op.Unsqueeze(count_to(heads), [1, 2])
    table = op.Reshape(value, op.Concat(batch * length * heads, channels, axis=0), allowzero=1)
    samples = bilinear(table, first, heads, y, x, h, w, attention_weights)
    shape = op.Concat(batch, dim(attention_weights, 1), heads * channels, axis=0)
    total = op.Reshape(op.ReduceSum(samples, [3, 4], keepdims=0), shape, allowzero=1)
    return op.CastLike(total, value)


@script()
def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    h, w, start = _levels(value, spatial_shapes, level_start_index)
    return _attend(value, h, w, start, sampling_locations, attention_weights)


@script()
def ms_deform_attn_ragged(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    points: Sequence[int],
) -> Tensor:
    """The samples are taken as one level, whose size and start differ from point to point."""
    counts = op.Constant(value_ints=points)
    levels = count_to(dim(counts, 0))
    ends = op.ReduceSum(op.Where(levels <= op.Unsqueeze(levels, [1]), counts, 0), [1], keepdims=0)
    sample = op.Unsqueeze(count_to(op.ReduceSum(counts)), [1])
    level = op.ReduceSum(op.Cast(sample >= ends, to=INT64), [1], keepdims=0)
    h, w, start = _levels(value, spatial_shapes, level_start_index)
    return _attend(
        value,
        op.Transpose(op.Gather(h, level)),
        op.Transpose(op.Gather(w, level)),
        op.Transpose(op.Gather(start, level)),
        op.Unsqueeze(sampling_locations, [3]),
        op.Unsqueeze(attention_weights, [3]),
    )
