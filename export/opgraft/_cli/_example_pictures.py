"""Examples for a model that takes pictures. Normal noise is black to one that takes 0 to 255."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import InputError
from .._onnx.pictures import Preparation
from ..compat.openmmlab._datasets import rounded_size
from ..runtime._pictures import Size, normalized, prepare_picture, read_picture

_PATCHES = 12
_GRAIN = 20  # no two places look alike, so that scores do not tie


def made_up(shape: Sequence[int], preparation: Preparation | None) -> NDArray[Any]:
    """Bright rectangles on a dark ground, in the last two axes."""
    if len(shape) < 4 or 0 in shape:
        raise InputError(f"expected --shape to be that of a batch of pictures, got {list(shape)}")
    random, size = np.random.default_rng(0), np.array(shape[-2:])
    pixels = np.full(shape, 2 * _GRAIN, np.float32)
    for picture in pixels:
        for _ in range(_PATCHES):
            extent = np.ceil(random.uniform(0.1, 0.35, 2) * size).astype(int)
            top, left = random.integers(size - extent + 1)
            color = random.uniform(3 * _GRAIN, 255 - _GRAIN, (*shape[1:-2], 1, 1))
            picture[..., top : top + extent[0], left : left + extent[1]] = color
    pixels += (random.random(shape, np.float32) * 2 - 1) * _GRAIN
    return normalized(pixels, preparation) if preparation and shape[-3] == 3 else pixels


def from_file(
    path: Path, preparation: Preparation | None, shape: Sequence[int] | None, size: Size | None
) -> NDArray[Any]:
    """At `shape`, or else `size`, or else about the picture's own size."""
    if preparation is None:
        raise InputError(
            f"the model does not say how a picture is prepared, so it cannot take {path}; give "
            "--shape, or a .npy file"
        )
    picture = read_picture(path)
    shape = shape or (1, 3, *(size or rounded_size(picture.height, picture.width)))
    if len(shape) != 4 or shape[1] != 3:
        raise InputError(f"expected a picture's --shape to be Bx3xHxW, got {list(shape)}")
    prepared = prepare_picture(picture, preparation, (shape[2], shape[3]))
    return np.broadcast_to(prepared.array, shape).copy()
