"""Bilinear samples by Gather, which every runtime builds, for sizes known only at run time."""

from ._text import FLOAT, INT64, Value


def _taps(position: Value, size: Value) -> list[tuple[Value, Value, Value]]:
    """The pixels on either side: each one's index, whether it is inside, and its weight."""
    op = position.op
    near = op("Min", op("Where", position > -2.0, position, -2.0), size.to(FLOAT))
    whole = op("Floor", near)
    first, fraction = whole.to(INT64), near - whole
    sides = [(first, 1.0 - fraction), (first + 1, fraction)]
    return [(index, (index >= 0) & (index < size), weight) for index, weight in sides]


def sample(
    table: Value, first: Value, step: Value, y: Value, x: Value, h: Value, w: Value, scale: Value
) -> Value:
    """`scale` times the samples at (y, x), in float32, with the table's columns as a last axis.

    Pixel p of an h by w image is row `first + p * step` of the table.
    """
    op = table.op
    padded, spare = op("Pad", table.to(FLOAT), [0, 0, 1, 0]), table.size(0)
    columns, terms = _taps(x, w), []
    for row, row_inside, row_weight in _taps(y, h):
        for column, column_inside, column_weight in columns:
            index = op(
                "Where", row_inside & column_inside, first + (row * w + column) * step, spare
            )
            weight = (scale.to(FLOAT) * row_weight * column_weight).unsqueeze(-1)
            terms.append(op("Gather", padded, index) * weight)
    return sum(terms[1:], terms[0])
