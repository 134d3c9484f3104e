import numpy as np
from numpy.random import RandomState

from .._examples import Example


def tin_shift(random: RandomState) -> Example:
    return [random.randn(2, 5, 12, 35), np.array([[1, -2, 0], [-1, 3, 2]])], {}
