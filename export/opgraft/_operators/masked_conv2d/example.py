from numpy.random import RandomState

from .._examples import (
    CONVOLUTION,
    CONVOLUTION_INPUT,
    CONVOLUTION_OUTPUT,
    CONVOLUTION_WEIGHT,
    Example,
)


def masked_conv2d(random: RandomState) -> Example:
    input, weight = random.randn(*CONVOLUTION_INPUT), random.randn(*CONVOLUTION_WEIGHT)
    mask = random.rand(len(input), *CONVOLUTION_OUTPUT) < 0.6
    return [input, mask, weight, 5 * random.randn(len(weight))], CONVOLUTION | {"channels_last": 0}
