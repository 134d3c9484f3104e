"""The inputs and attributes on which `opgraft doctor` tries the operator."""

from typing import Any

from numpy.random import RandomState


def my_op(random: RandomState) -> tuple[list[Any], dict[str, Any]]:
    return [random.randn(3, 5, 37), random.randn(3, 5, 37)], {"sharpness": 1.5}
