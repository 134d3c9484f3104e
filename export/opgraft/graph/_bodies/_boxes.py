"""Overlaps as kernels/common/boxes.h has them. A box is a list of tensors that broadcast."""

from ._text import FLOAT, LARGEST, Value

Box = list[Value]


def aligned(boxes: Value) -> Box:
    x1, y1, x2, y2 = (boxes.to(FLOAT).pick(i, -1) for i in range(4))
    return [x1, y1, x2, y2, (x2 - x1) * (y2 - y1)]


def aligned_iou(a: Box, b: Box) -> Value:
    op = a[0].op
    w, h = (op("Relu", op("Min", a[i + 2], b[i + 2]) - op("Max", a[i], b[i])) for i in (0, 1))
    common = w * h
    return common / (a[4] + b[4] - common)


def rotated(boxes: Value, turn: Value | float = 1.0) -> Box:
    """`turn` is -1 for angles that run anticlockwise."""
    op = boxes.op
    x, y, w, h, angle = (boxes.to(FLOAT).pick(i, -1) for i in range(5))
    finite = abs(x + y + w * w + h * h + angle) <= LARGEST
    sound = (w > 0.0) & (w * h >= 1e-14) & finite
    fields = [x, y, w * h, w * 0.5, h * 0.5, op("Sin", angle * turn), op("Cos", angle)]
    return [op("Where", sound, field, 0.0) for field in fields]


def _within(value: Value, limit: Value) -> Value:
    return value.op("Min", value.op("Max", value, -limit), limit)


def _pressed_edge(x0: Value, y0: Value, x1: Value, y1: Value, w: Value, h: Value) -> Value:
    op = x0.op
    start, end = _within(y0, h), _within(y1, h)
    rise = op("Where", op("Equal", y0, y1), 1.0, y1 - y0)
    a, b = (x0 + (x1 - x0) * op("Clip", (y - y0) / rise, 0.0, 1.0) for y in (start, end))
    low, high = op("Min", a, b), op("Max", a, b)
    left, right = _within(low, w), _within(high, w)
    beyond = op("Relu", high - op("Max", low, w)) - op("Relu", op("Min", high, -w) - low)
    total = (left + right) * 0.5 * (right - left) + w * beyond
    return (end - start) * op("Where", high > low, total / (high - low), left)


def rotated_iou(a: Box, b: Box, of_second: Value | float = 1.0) -> Value:
    """`of_second` is 0 to divide by a's area alone."""
    op = a[0].op
    (x, y, area, w, h, sin, cos), (bx, by, b_area, bw, bh, b_sin, b_cos) = a, b
    dx, dy = bx - x, by - y
    cx, cy = dx * cos + dy * sin, dy * cos - dx * sin
    parallel = op("Equal", sin, b_sin) & op("Equal", cos, b_cos)
    s = op("Where", parallel, 0.0, b_sin * cos - b_cos * sin)
    c = op("Where", parallel, 1.0, b_cos * cos + b_sin * sin)
    ux, uy, vx, vy = bw * c, bw * s, -bh * s, bh * c
    xs = [cx + ux + vx, cx - ux + vx, cx - ux - vx, cx + ux - vx]
    ys = [cy + uy + vy, cy - uy + vy, cy - uy - vy, cy + uy - vy]
    edges = [_pressed_edge(xs[i - 1], ys[i - 1], xs[i], ys[i], w, h) for i in range(4)]
    meet = (abs(cx) < w + abs(ux) + abs(vx)) & (abs(cy) < h + abs(uy) + abs(vy))
    meet &= abs(cx * c + cy * s) < bw + abs(w * c) + abs(h * s)
    meet &= abs(cy * c - cx * s) < bh + abs(w * s) + abs(h * c)
    common = op("Min", op("Min", sum(edges[1:], edges[0]), area), b_area)
    return op("Where", meet & (common > 0.0), common / (area + (b_area - common) * of_second), 0.0)
