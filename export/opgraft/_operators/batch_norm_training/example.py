from numpy.random import RandomState

from .._examples import Example
from ..batch_norm.example import LAYOUT, SHAPE, parameters


def batch_norm_moments(random: RandomState) -> Example:
    return [3 + random.randn(*SHAPE)], {"eps": 0.125, **LAYOUT}


def batch_norm_backward_sums(random: RandomState) -> Example:
    input, grad, residual = random.randn(3, *SHAPE)
    inputs = [input, grad + 1, *parameters(random), residual]
    return inputs, {"activation": "silu", **LAYOUT}


def batch_norm_backward_data(random: RandomState) -> Example:
    inputs, attrs = batch_norm_backward_sums(random)
    return [*inputs, *(50 * random.randn(2, SHAPE[1]))], attrs
