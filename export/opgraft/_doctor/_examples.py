"""The inputs that each operator is checked on.

They are small, but no two sizes are alike and none is a whole number of tiles. They stay clear of
the places where a result jumps, so that rounding cannot decide one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import RandomState  # whose numbers are the same in every release of numpy
from numpy.typing import NDArray

# The inputs in the descriptor's order, in any dtype, and the attributes by name.
Example = tuple[list[NDArray[Any]], dict[str, Any]]

EXAMPLES: dict[str, Callable[[RandomState], Example]] = {}

_NORM_SHAPE = (3, 5, 7, 9)
_NORM_LAYOUT = {"per_activation": 0, "channels_last": 0}
_RELU, _SILU = 1, 3
_CONVOLUTION = {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2], "groups": 1}
_CONVOLUTION_INPUT = (2, 16, 11, 13)
_CONVOLUTION_WEIGHT = (24, 16, 3, 2)
_CONVOLUTION_OUTPUT = (6, 12)


def _example(make: Callable[[RandomState], Example]) -> Callable[[RandomState], Example]:
    """The function has the operator's name."""
    EXAMPLES[make.__name__] = make
    return make


def _odd_fractions(random: RandomState, low: int, high: int, unit: int, *shape: int) -> Any:
    """Odd multiples of 1 / `unit` are exact in every dtype, and never fall on a pixel."""
    return (2 * random.randint(low, high, shape) + 1) / unit


@_example
def tin_shift(random: RandomState) -> Example:
    return [random.randn(2, 5, 12, 35), np.array([[1, -2, 0], [-1, 3, 2]])], {}


@_example
def temporal_interlace(random: RandomState) -> Example:
    offset, gate = _odd_fractions(random, -20, 20, 16, 2, 3), random.uniform(0.5, 2, (2, 5, 3))
    return [random.randn(2, 5, 14, 35), offset, gate], {"channels": 12}


@_example
def temporal_interlace_backward(random: RandomState) -> Example:
    inputs, attrs = temporal_interlace(random)
    return [*inputs, random.randn(*inputs[0].shape)], attrs


def _norm_parameters(random: RandomState) -> list[NDArray[Any]]:
    """A mean, a positive spread, a weight and a bias."""
    mean, weight, bias = random.randn(3, _NORM_SHAPE[1])
    return [mean, random.uniform(0.5, 2, mean.shape), weight, bias]


@_example
def batch_norm(random: RandomState) -> Example:
    inputs = [random.randn(*_NORM_SHAPE), *_norm_parameters(random)]
    return inputs, {"eps": 0.125, "activation": _SILU, **_NORM_LAYOUT}


@_example
def batch_norm_add(random: RandomState) -> Example:
    inputs = [*random.randn(2, *_NORM_SHAPE), *_norm_parameters(random)]
    return inputs, {"eps": 0.125, "activation": _RELU, **_NORM_LAYOUT}


@_example
def batch_norm_moments(random: RandomState) -> Example:
    return [3 + random.randn(*_NORM_SHAPE)], {"eps": 0.125, **_NORM_LAYOUT}


@_example
def batch_norm_backward_sums(random: RandomState) -> Example:
    input, grad, residual = random.randn(3, *_NORM_SHAPE)
    inputs = [input, grad + 1, *_norm_parameters(random), residual]
    return inputs, {"activation": _SILU, **_NORM_LAYOUT}


@_example
def batch_norm_backward_data(random: RandomState) -> Example:
    inputs, attrs = batch_norm_backward_sums(random)
    return [*inputs, *(50 * random.randn(2, _NORM_SHAPE[1]))], attrs


@_example
def masked_conv2d(random: RandomState) -> Example:
    input, weight = random.randn(*_CONVOLUTION_INPUT), random.randn(*_CONVOLUTION_WEIGHT)
    mask = random.rand(len(input), *_CONVOLUTION_OUTPUT) < 0.6
    return [input, mask, weight, 5 * random.randn(len(weight))], _CONVOLUTION | {"channels_last": 0}


def _positions(random: RandomState, height: int, width: int) -> list[NDArray[Any]]:
    """Rows and columns, with no position twice."""
    return list(np.divmod(random.permutation(height * width)[:37], width))


@_example
def masked_im2col(random: RandomState) -> Example:
    inputs = [random.randn(1, 5, 7, 10), *_positions(random, 7, 9)]
    return inputs, {"kernel_shape": [3, 2], "padding": [1, 0]}


@_example
def masked_col2im(random: RandomState) -> Example:
    rows, cols = _positions(random, 7, 9)
    return [random.randn(5, len(rows)), rows, cols, np.zeros((7, 9))], {}


@_example
def ms_deform_attn(random: RandomState) -> Example:
    levels, starts = np.array([[5, 7], [3, 2]]), np.array([0, 35])
    samples = (2, 11, 3, len(levels), 4)
    locations = _odd_fractions(random, -8, 72, 128, *samples, 2)  # some lie outside
    return [random.randn(2, 41, 3, 16), levels, starts, locations, random.rand(*samples)], {}


@_example
def ms_deform_attn_backward(random: RandomState) -> Example:
    inputs, attrs = ms_deform_attn(random)
    return [*inputs, random.randn(2, 11, 3 * 16)], attrs


@_example
def deform_conv2d(random: RandomState) -> Example:
    input, weight = random.randn(*_CONVOLUTION_INPUT), random.randn(*_CONVOLUTION_WEIGHT)
    groups = 2
    planes = groups * weight[0, 0].size
    offset = _odd_fractions(random, -24, 24, 16, len(input), 2 * planes, *_CONVOLUTION_OUTPUT)
    mask = random.rand(len(input), planes, *_CONVOLUTION_OUTPUT)
    inputs = [input, offset, weight, mask, 5 * random.randn(len(weight))]
    return inputs, _CONVOLUTION | {"channels_last": 0, "offset_groups": groups}


@_example
def deform_conv2d_backward(random: RandomState) -> Example:
    (input, offset, weight, mask, _), attrs = deform_conv2d(random)
    grad = random.randn(mask[:, 0].size, weight[0, 0].size, input.shape[1])
    return [np.moveaxis(input, 1, -1), offset, weight, mask, grad], attrs | {"channels_last": 1}


def _rotated_boxes(random: RandomState, *shape: int) -> NDArray[Any]:
    """Close enough together that most of them overlap."""
    centres, sides = random.uniform(0, 12, (*shape, 2)), random.uniform(6, 16, (*shape, 2))
    return np.concatenate([centres, sides, random.uniform(-3, 3, (*shape, 1))], -1)


def _suppression(random: RandomState, boxes: NDArray[Any]) -> Example:
    """No two scores tie, even in bfloat16, and some slots are left over."""
    batch, count, _ = boxes.shape
    scores = np.stack([random.permutation(count) / 128 for _ in range(batch)])
    inputs = [boxes, scores, random.randint(2, size=(batch, count))]
    return inputs, {"iou_threshold": 0.3, "score_threshold": 0.1, "max_output": 24}


@_example
def nms_padded(random: RandomState) -> Example:
    corners, sides = random.uniform(0, 12, (2, 70, 2)), random.uniform(6, 16, (2, 70, 2))
    return _suppression(random, np.concatenate([corners, corners + sides], -1))


@_example
def nms_rotated_padded(random: RandomState) -> Example:
    return _suppression(random, _rotated_boxes(random, 2, 70))


@_example
def box_iou_rotated(random: RandomState) -> Example:
    boxes = [_rotated_boxes(random, 19), _rotated_boxes(random, 37)]
    return boxes, {"over_first": 0, "aligned": 0, "clockwise": 1}
