from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from .._scripts import INT64, bilinear, count_to, dim, real


@script()
def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    batch = dim(value, 0)
    length = dim(value, 1)
    heads = dim(value, 2)
    channels = dim(value, 3)
    sizes = op.Cast(spatial_shapes, to=INT64)
    stated_h = op.Gather(sizes, [0], axis=1)
    w = op.Gather(sizes, [1], axis=1)
    start = op.Unsqueeze(op.Cast(level_start_index, to=INT64), [1])
    bounded = (op.Min(stated_h, w, start) >= 0) & (op.Max(stated_h, w, start) <= length)
    h = op.Where(bounded & (start + stated_h * w <= length), stated_h, 0)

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
