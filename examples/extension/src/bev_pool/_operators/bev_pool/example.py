from typing import Any

import torch
from numpy.random import RandomState

from .function import sorted_points

Example = tuple[list[Any], dict[str, Any]]


def bev_pool(random: RandomState) -> Example:
    cells = torch.from_numpy(random.randint(-9, 2 * 35, (2, 3, 4, 3, 5)))
    points = [each.numpy() for each in sorted_points(cells)]
    return [random.rand(*cells.shape), random.randn(2, 3, 3, 5, 20), *points], {"grid": [1, 5, 7]}


def bev_pool_backward(random: RandomState) -> Example:
    inputs, attrs = bev_pool(random)
    return [*inputs[:5], random.randn(2, 1, 5, 7, 20)], attrs
