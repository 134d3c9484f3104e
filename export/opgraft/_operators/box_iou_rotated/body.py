"""Overlaps as kernels/common/boxes.h has them."""

from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from .._scripts import LARGEST, dim, real


@script()
def rotated_fields(
    boxes: Tensor, turn: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The centre, the half sides, and the sine and cosine. `turn` is -1 for anticlockwise angles.

    All are 0 for a box that overlaps nothing.
    """
    wide = real(boxes)
    x = op.Gather(wide, 0, axis=-1)
    y = op.Gather(wide, 1, axis=-1)
    w = op.Gather(wide, 2, axis=-1)
    h = op.Gather(wide, 3, axis=-1)
    angle = op.Gather(wide, 4, axis=-1)
    sound = (w > 0.0) & (w * h >= 1e-14) & (op.Abs(x + y + w * w + h * h + angle) <= LARGEST)
    return (
        op.Where(sound, x, 0.0),
        op.Where(sound, y, 0.0),
        op.Where(sound, w * 0.5, 0.0),
        op.Where(sound, h * 0.5, 0.0),
        op.Where(sound, op.Sin(angle * turn), 0.0),
        op.Where(sound, op.Cos(angle), 0.0),
    )


@script()
def _within(value: Tensor, limit: Tensor) -> Tensor:
    return op.Min(op.Max(value, -limit), limit)


@script()
def _pressed_edge(x0: Tensor, y0: Tensor, x1: Tensor, y1: Tensor, w: Tensor, h: Tensor) -> Tensor:
    """An edge's share of the area, once it is pressed into the box of half sides w and h."""
    start = _within(y0, h)
    end = _within(y1, h)
    rise = op.Where(y0 == y1, 1.0, y1 - y0)
    run = x1 - x0
    at_start = x0 + run * op.Clip((start - y0) / rise, 0.0, 1.0)
    at_end = x0 + run * op.Clip((end - y0) / rise, 0.0, 1.0)
    low = op.Min(at_start, at_end)
    high = op.Max(at_start, at_end)
    left = _within(low, w)
    right = _within(high, w)
    beyond = op.Relu(high - op.Max(low, w)) - op.Relu(op.Min(high, -w) - low)
    total = (left + right) * 0.5 * (right - left) + w * beyond
    return (end - start) * op.Where(high > low, total / (high - low), left)


@script()
def rotated_overlap(
    x: Tensor,
    y: Tensor,
    w: Tensor,
    h: Tensor,
    sin: Tensor,
    cos: Tensor,
    bx: Tensor,
    by: Tensor,
    bw: Tensor,
    bh: Tensor,
    b_sin: Tensor,
    b_cos: Tensor,
    of_second: Tensor,
) -> Tensor:
    """Of two boxes' fields, which broadcast. `of_second` is 0 to divide by the first's area."""
    # The second box, in the frame of the first.
    dx = bx - x
    dy = by - y
    cx = dx * cos + dy * sin
    cy = dy * cos - dx * sin
    parallel = (sin == b_sin) & (cos == b_cos)
    s = op.Where(parallel, 0.0, b_sin * cos - b_cos * sin)
    c = op.Where(parallel, 1.0, b_cos * cos + b_sin * sin)
    ux = bw * c
    uy = bw * s
    vx = -bh * s
    vy = bh * c
    x0 = cx + ux + vx
    y0 = cy + uy + vy
    x1 = cx - ux + vx
    y1 = cy - uy + vy
    x2 = cx - ux - vx
    y2 = cy - uy - vy
    x3 = cx + ux - vx
    y3 = cy + uy - vy
    inside = (
        _pressed_edge(x3, y3, x0, y0, w, h)
        + _pressed_edge(x0, y0, x1, y1, w, h)
        + _pressed_edge(x1, y1, x2, y2, w, h)
        + _pressed_edge(x2, y2, x3, y3, w, h)
    )
    meet = (
        (op.Abs(cx) < w + op.Abs(ux) + op.Abs(vx))
        & (op.Abs(cy) < h + op.Abs(uy) + op.Abs(vy))
        & (op.Abs(cx * c + cy * s) < bw + op.Abs(w * c) + op.Abs(h * s))
        & (op.Abs(cy * c - cx * s) < bh + op.Abs(w * s) + op.Abs(h * c))
    )
    area = w * h * 4.0
    b_area = bw * bh * 4.0
    common = op.Min(op.Min(inside, area), b_area)
    return op.Where(meet & (common > 0.0), common / (area + (b_area - common) * of_second), 0.0)


@script()
def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, over_first: int, aligned: int, clockwise: int
) -> Tensor:
    turn = real(clockwise) * 2.0 - 1.0
    more = dim(boxes2, 0) - 1
    shape = op.Concat(1 + more * aligned, 1 + more - more * aligned, [5], axis=0)
    x, y, w, h, sin, cos = rotated_fields(op.Unsqueeze(boxes1, [1]), turn)
    bx, by, bw, bh, b_sin, b_cos = rotated_fields(op.Reshape(boxes2, shape, allowzero=1), turn)
    of_second = 1.0 - real(over_first)
    overlap = rotated_overlap(x, y, w, h, sin, cos, bx, by, bw, bh, b_sin, b_cos, of_second)
    return op.CastLike(overlap, boxes1)
