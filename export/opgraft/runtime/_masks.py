"""Instance masks, from the size that a head gives them to that of the picture."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._errors import InputError


def _weights(start: float, end: float, cells: int, pixels: int) -> NDArray[Any]:
    """[pixels, cells]: each pixel's bilinear weights, which are zeros far outside the box."""
    places = (np.arange(pixels) + 0.5 - start) / (end - start) * cells - 0.5
    weights: NDArray[Any] = np.maximum(1 - np.abs(places[:, None] - np.arange(cells)), 0)
    return weights


def paste_masks(
    masks: ArrayLike, boxes: ArrayLike, size: tuple[int, int], threshold: float = 0.5
) -> NDArray[np.bool_]:
    """Stretches each of one image's masks over its box.

    Args:
        masks: [K, h, w] probabilities.
        boxes: [K, 4], as (x1, y1, x2, y2). An empty box, as in an unused slot, gives no pixels.
        size: The picture's height and width.
        threshold: The probability from which a pixel belongs to its mask.

    Returns:
        [K, height, width] booleans.

    Example:
        >>> opgraft.paste_masks(np.ones((1, 28, 28)), [[1, 0, 3, 1]], (1, 4))
        array([[[False,  True,  True, False]]])
    """
    cells, corners = np.asarray(masks, np.float64), np.asarray(boxes, np.float64)
    if cells.ndim != 3 or corners.shape != (len(cells), 4):
        raise InputError(
            "expected masks of shape [K, h, w] and boxes of shape [K, 4], "
            f"got {list(cells.shape)} and {list(corners.shape)}"
        )
    pasted = np.zeros((len(cells), *size), bool)
    for picture, mask, (x1, y1, x2, y2) in zip(pasted, cells, corners, strict=True):
        if x2 > x1 and y2 > y1:
            rows = _weights(y1, y2, mask.shape[0], size[0])
            columns = _weights(x1, x2, mask.shape[1], size[1])
            down, across = rows.any(1), columns.any(1)
            picture[np.ix_(down, across)] = rows[down] @ mask @ columns[across].T >= threshold
    return pasted
