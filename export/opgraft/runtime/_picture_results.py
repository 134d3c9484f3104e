"""A model's results, taken from the pixels of its input to those of the picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .._errors import InputError
from ._masks import paste_masks
from ._pictures import Size

_DETECTIONS = ("boxes", "scores", "labels", "count")
_LABEL_MAP = "label_map"


@dataclass(frozen=True)
class PictureResults:
    """What a model finds in one picture, in that picture's pixels."""

    picture: Image.Image
    """The picture, upright and in RGB."""
    class_names: Sequence[str]
    """The name of each label, if the file has them."""
    outputs: Mapping[str, NDArray[Any]]
    """The model's own outputs, unchanged."""
    boxes: NDArray[Any] = field(default_factory=lambda: np.zeros((0, 4)))
    """[N, 4] as (x1, y1, x2, y2) and clipped, or [N, 5] as (x, y, width, height, radians)."""
    corners: NDArray[Any] = field(default_factory=lambda: np.zeros((0, 4, 2)))
    """[N, 4, 2], not clipped."""
    scores: NDArray[Any] = field(default_factory=lambda: np.zeros(0))
    """[N], falling."""
    labels: NDArray[Any] = field(default_factory=lambda: np.zeros(0, np.int64))
    """[N]."""
    masks: NDArray[Any] | None = None
    """At the head's size. `mask` pastes one."""
    keypoints: NDArray[Any] | None = None
    """[N, points, 2 or more], starting with x and y."""
    label_map: NDArray[Any] | None = None
    """A segmenter's label for each pixel."""

    def name(self, label: int) -> str:
        """The label's number, if the file has no name for it."""
        return self.class_names[label] if 0 <= label < len(self.class_names) else str(label)

    def mask(self, index: int) -> NDArray[np.bool_]:
        """One detection's mask, at the picture's size."""
        if self.masks is None or self.boxes.shape[1] != 4:
            raise InputError("the model gives no masks of upright boxes")
        box, size = self.corners[index, ::2].ravel(), (self.picture.height, self.picture.width)
        pasted: NDArray[np.bool_] = paste_masks([self.masks[index]], [box], size)[0]
        return pasted


def require_known_outputs(names: Sequence[str]) -> None:
    if _LABEL_MAP not in names and not set(_DETECTIONS) <= set(names):
        raise InputError(
            f"expected a detector's outputs ({', '.join(_DETECTIONS)}) or a segmenter's "
            f"({_LABEL_MAP}), got {', '.join(names)}; export it without --output-names"
        )


def _corners(boxes: NDArray[Any]) -> NDArray[Any]:
    if boxes.shape[1] == 4:
        return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    offsets = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2
    x, y, width, height, angle = boxes.T[..., None]
    points = x + 1j * y + (offsets.real * width + 1j * offsets.imag * height) * np.exp(1j * angle)
    return np.stack([points.real, points.imag], -1)


def _scaled_rotated(boxes: NDArray[Any], factors: NDArray[Any]) -> NDArray[Any]:
    """Unequal factors make a parallelogram. The box has its sides, and the first one's angle."""
    cos, sin, (across, down) = np.cos(boxes[:, 4]), np.sin(boxes[:, 4]), factors
    width = boxes[:, 2] * np.hypot(across * cos, down * sin)
    height = boxes[:, 3] * np.hypot(across * sin, down * cos)
    turn = np.arctan2((down - across) * sin * cos, across * cos**2 + down * sin**2)
    return np.column_stack([boxes[:, :2] * factors, width, height, boxes[:, 4] + turn])


def _detections(
    outputs: Mapping[str, NDArray[Any]], picture: Image.Image, filled: Size, threshold: float
) -> dict[str, Any]:
    count, factors = int(outputs["count"][0]), np.divide(picture.size, filled[::-1])
    names = {"boxes", "scores", "labels", "masks", "keypoints"} & outputs.keys()
    found = {name: outputs[name][0, :count] for name in names}
    found |= {name: found[name].astype(np.float64) for name in names - {"labels"}}
    if not all(np.isfinite(array).all() for array in found.values()):
        raise InputError("the model gives NaN or an infinity for this picture")
    found["corners"] = _corners(found["boxes"]) * factors
    if found["boxes"].shape[1] == 4:
        found["boxes"] = found["corners"][:, ::2].clip(0, picture.size).reshape(-1, 4)
    else:
        found["boxes"] = _scaled_rotated(found["boxes"], factors)
    if "keypoints" in found:
        found["keypoints"][..., :2] = (found["keypoints"][..., :2] * factors).clip(0, picture.size)
    inside = (found["corners"].min(1) < picture.size) & (found["corners"].max(1) > 0)
    kept = inside.all(1) & (found["scores"] >= threshold)
    return {name: array[kept] for name, array in found.items()}


def _label_map(labels: NDArray[Any], picture: Image.Image, filled: Size) -> NDArray[Any]:
    cropped = Image.fromarray(labels[: filled[0], : filled[1]].astype(np.int32))
    return np.asarray(cropped.resize(picture.size, Image.Resampling.NEAREST))


def in_picture(
    outputs: Mapping[str, NDArray[Any]],
    picture: Image.Image,
    filled: Size,
    class_names: Sequence[str],
    threshold: float,
) -> PictureResults:
    """The results of the batch's first image. Detections outside the picture are dropped."""
    if _LABEL_MAP in outputs:
        found = {_LABEL_MAP: _label_map(outputs[_LABEL_MAP][0], picture, filled)}
    else:
        found = _detections(outputs, picture, filled, threshold)
    return PictureResults(picture, class_names, outputs, **found)
