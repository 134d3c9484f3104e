"""The functions that stand in for mmcv's compiled ones."""

from collections.abc import Callable
from typing import Any

from ..._registry import built_in_parts
from . import (
    _chamfer,
    _convex_giou,
    _polygons,
    _psa_mask,
    _rotated_filter,
    _softmax_focal_loss,
    _sort_vertices,
    _suppression,
)

# These modules need no kernel of ours.
_PLAIN_PYTORCH = (
    _chamfer,
    _convex_giou,
    _polygons,
    _psa_mask,
    _rotated_filter,
    _softmax_focal_loss,
    _sort_vertices,
    _suppression,
)


def supplied() -> list[Callable[..., Any]]:
    """Each has the name that `mmcv._ext` gives it."""
    parts = [*built_in_parts("mmcv"), *_PLAIN_PYTORCH]
    return [function for part in parts for function in part.FUNCTIONS]
