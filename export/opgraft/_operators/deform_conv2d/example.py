import numpy as np
from numpy.random import RandomState

from .._examples import (
    CONVOLUTION,
    CONVOLUTION_INPUT,
    CONVOLUTION_OUTPUT,
    CONVOLUTION_WEIGHT,
    Example,
    odd_fractions,
)


def deform_conv2d(random: RandomState) -> Example:
    input, weight = random.randn(*CONVOLUTION_INPUT), random.randn(*CONVOLUTION_WEIGHT)
    groups = 2
    planes = groups * weight[0, 0].size
    offset = odd_fractions(random, -24, 24, 16, len(input), 2 * planes, *CONVOLUTION_OUTPUT)
    mask = random.rand(len(input), planes, *CONVOLUTION_OUTPUT)
    inputs = [input, offset, weight, mask, 5 * random.randn(len(weight))]
    return inputs, CONVOLUTION | {"channels_last": 0, "offset_groups": groups}


def deform_conv2d_backward(random: RandomState) -> Example:
    (input, offset, weight, mask, _), attrs = deform_conv2d(random)
    grad = random.randn(mask[:, 0].size, weight[0, 0].size, input.shape[1])
    return [np.moveaxis(input, 1, -1), offset, weight, mask, grad], attrs | {"channels_last": 1}
