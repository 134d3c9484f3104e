from ._bilinear import sample
from ._text import FLOAT, INT64, Text


def _body() -> str:
    op = Text()
    value, shapes, starts = op.inputs("value spatial_shapes level_start_index")
    locations, weights = op.inputs("sampling_locations attention_weights")
    batch, length, heads, channels = (value.size(axis) for axis in range(4))
    h, w, start = (
        each.to(INT64).unsqueeze(1) for each in (shapes.pick(0, 1), shapes.pick(1, 1), starts)
    )
    fits = (op("Min", h, w, start) >= 0) & (op("Max", h, w, start) <= length)
    h = op("Where", fits & (start + h * w <= length), h, 0)

    x, y = (locations.to(FLOAT).pick(i, 5) * size.to(FLOAT) - 0.5 for i, size in enumerate((w, h)))
    first = (batch.range().unsqueeze(1, 2, 3, 4) * length + start) * heads
    first += heads.range().unsqueeze(1, 2)
    table = value.reshape(batch * length * heads, channels)
    total = op("ReduceSum", sample(table, first, heads, y, x, h, w, weights), [3, 4], keepdims=0)
    op.output(
        "output", op("CastLike", total.reshape(batch, weights.size(1), heads * channels), value)
    )
    return str(op)


BODY = _body()
