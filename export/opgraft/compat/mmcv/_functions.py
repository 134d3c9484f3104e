"""The functions that stand in for mmcv's compiled ones."""

from collections.abc import Callable
from typing import Any

from ..._registry import built_in_parts


def supplied() -> list[Callable[..., Any]]:
    """Each has the name that `mmcv._ext` gives it."""
    return [function for part in built_in_parts("mmcv") for function in part.FUNCTIONS]
