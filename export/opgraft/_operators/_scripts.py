"""The parts that several operators' bodies and converters share."""

from onnx_ir import DataType
from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

FLOAT, INT32, INT64 = map(int, (DataType.FLOAT, DataType.INT32, DataType.INT64))
LARGEST = 3.4028234e38  # in float32
_MOST_ROWS = 2**30


@script()
def real(x: Tensor) -> Tensor:
    return op.Cast(x, to=FLOAT)


@script()
def dim(x: Tensor, axis: int) -> Tensor:
    """One size, with the shape [1], so that it can be joined to others."""
    return op.Gather(op.Shape(x), op.Reshape(axis, [1]))


@script()
def count_to(size: Tensor) -> Tensor:
    return op.Range(0, op.Squeeze(size, [0]), 1)


@script()
def activated(linear: Tensor, activation: int) -> Tensor:
    """Relu and Clip may turn NaN into a number, as the kernels never do, but runtimes fuse them."""
    if activation == 0:
        output = op.Identity(linear)
    elif activation == 1:
        output = op.Relu(linear)
    elif activation == 2:
        output = op.Clip(linear, 0.0, 6.0)
    else:
        output = linear * op.Sigmoid(linear)
    return output


@script()
def zero_bias(weight: Tensor) -> Tensor:
    return op.CastLike(op.Expand(0.0, dim(weight, 0)), weight)


@script()
def channels_as_given(planes: Tensor, channels_last: int) -> Tensor:
    if channels_last == 0:
        images = op.Identity(planes)
    else:
        images = op.Transpose(planes, perm=[0, 2, 3, 1])
    return images


@script()
def channels_moved_last(images: Tensor, channels_last: int) -> Tensor:
    if channels_last == 0:
        pixels = op.Transpose(images, perm=[0, 2, 3, 1])
    else:
        pixels = op.Identity(images)
    return pixels


@script()
def channels_moved_back(pixels: Tensor, channels_last: int) -> Tensor:
    """The reverse of `channels_moved_last`."""
    if channels_last == 1:
        images = op.Identity(pixels)
    else:
        images = op.Transpose(pixels, perm=[0, 3, 1, 2])
    return images


@script()
def channels_moved_second(images: Tensor, channels_last: int) -> Tensor:
    """`channels_as_given` is its reverse."""
    if channels_last == 0:
        planes = op.Identity(images)
    else:
        planes = op.Transpose(images, perm=[0, 3, 1, 2])
    return planes


@script()
def clamped(position: Tensor, size: Tensor) -> Tensor:
    """Brings a position that is up to a pixel outside to the edge, and others to where it is 0."""
    inside = (position >= -1.0) & (position <= real(size))
    return op.Where(inside, op.Min(op.Relu(position), real(size - 1)), -2.0)


@script()
def _whole_and_fraction(position: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """A position that is far outside, or NaN, is first moved to just outside."""
    near = op.Min(op.Where(position > -2.0, position, -2.0), real(size))
    whole = op.Floor(near)
    return whole, near - whole


@script()
def _neighbours(position: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The pixel before, the weight of the one after, and whether each of the two is inside."""
    whole, fraction = _whole_and_fraction(position, size)
    before = op.Cast(whole, to=INT64)
    return (before, fraction, (before >= 0) & (before < size), (before >= -1) & (before + 1 < size))


@script()
def _weighted_rows(
    padded: Tensor, spare: Tensor, row: Tensor, inside: Tensor, weight: Tensor
) -> Tensor:
    return op.Gather(padded, op.Where(inside, row, spare)) * op.Unsqueeze(weight, [-1])


@script()
def with_spare_row(table: Tensor) -> Tensor:
    """In float32, with a last row of zeros for whatever is outside."""
    return op.Pad(real(table), [0, 0, 1, 0])


@script(default_opset=op)
def bilinear(
    padded: Tensor,
    first: Tensor,
    step: Tensor,
    y: Tensor,
    x: Tensor,
    h: Tensor,
    w: Tensor,
    scale: Tensor,
) -> Tensor:
    """`scale` times the samples at (y, x), with the columns of a padded table as a last axis.

    Pixel p of an h by w image is row `first + p * step` of the table. The samples are gathered,
    which every runtime builds for sizes that are known only at run time.
    """
    spare = dim(padded, 0) - 1
    row, down, has_top, has_bottom = _neighbours(y, h)
    column, across, has_left, has_right = _neighbours(x, w)
    top = first + (row * w + column) * step
    bottom = top + w * step
    of_top = real(scale) * (1.0 - down)
    of_bottom = real(scale) * down
    of_left = 1.0 - across
    return (
        _weighted_rows(padded, spare, top, has_top & has_left, of_top * of_left)
        + _weighted_rows(padded, spare, top + step, has_top & has_right, of_top * across)
        + _weighted_rows(padded, spare, bottom, has_bottom & has_left, of_bottom * of_left)
        + _weighted_rows(padded, spare, bottom + step, has_bottom & has_right, of_bottom * across)
    )


@script()
def _both_neighbours(position: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels before and after, whether they are inside, and their weights, on a first axis."""
    whole, fraction = _whole_and_fraction(position, size)
    part = op.Unsqueeze(fraction, [0])
    before = op.Unsqueeze(op.Cast(whole, to=INT32), [0])
    pixels = op.Concat(before, before + 1, axis=0)
    return (
        pixels,
        (pixels >= 0) & (pixels < op.Cast(size, to=INT32)),
        op.Concat(1.0 - part, part, axis=0),
    )


@script(default_opset=op)
def bilinear_corners(
    first: Tensor,
    step: Tensor,
    spare: Tensor,
    y: Tensor,
    x: Tensor,
    h: Tensor,
    w: Tensor,
    scale: Tensor,
) -> tuple[Tensor, Tensor]:
    """The rows and the weights that `bilinear` sums, with a first axis for the four corners."""
    rows, has_row, of_row = _both_neighbours(y, h)
    columns, has_column, of_column = _both_neighbours(x, w)
    # Rows are numbered in int32, which is much faster. The Gather fails for 2**30 rows or more.
    last = op.Cast(spare + op.Gather([0], spare / _MOST_ROWS), to=INT32)
    across = op.Cast(step, to=INT32)
    down = op.Cast(w * step, to=INT32)
    # What is outside on either axis goes past the table's end, and so to its spare row.
    starts = op.Where(has_row, op.Cast(first, to=INT32) + rows * down, last)
    places = op.Min(op.Unsqueeze(starts, [1]) + op.Where(has_column, columns * across, last), last)
    weights = op.Unsqueeze(of_row * real(scale), [1]) * of_column
    shape = op.Concat([4], op.Shape(y), axis=0)
    return op.Reshape(places, shape, allowzero=1), op.Reshape(weights, shape, allowzero=1)
