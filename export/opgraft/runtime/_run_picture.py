"""Runs a detector or a segmenter on a picture, as its file's metadata says."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from .._errors import InputError
from .._files import PathLike
from .._onnx.model import EXAMPLE_SHAPES
from .._onnx.recorded import class_names_in, preparation_in
from ._engine_runner import EngineRunner
from ._picture_results import PictureResults, in_picture, require_known_outputs
from ._pictures import Size, as_viewed, prepare_picture, read_picture
from ._runner import Runner, check_shape


def _profile(runner: Runner) -> Sequence[Sequence[int]]:
    """An engine's smallest, usual and largest shapes, if it takes more than one."""
    shapes = runner.profile.shapes if isinstance(runner, EngineRunner) else {}
    return shapes.get(runner.inputs[0].name, ())


def _usual_size(runner: Runner, dims: Sequence[int | str]) -> Size:
    if isinstance(dims[0], int) and isinstance(dims[1], int):
        return dims[0], dims[1]
    if profile := _profile(runner):
        return profile[1][2], profile[1][3]
    try:
        ((_, _, height, width),) = json.loads(runner.metadata[EXAMPLE_SHAPES])
        return int(height), int(width)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"input {runner.inputs[0]} is dynamic, and the file records no example; give a size"
        ) from error


def _size_for(runner: Runner, dims: Sequence[int | str], picture: Image.Image, pads: bool) -> Size:
    """The usual size, turned on its side if that suits the picture and the model takes it."""
    height, width = _usual_size(runner, dims)
    crosswise = (height - width) * (picture.height - picture.width) < 0
    allowed = all(isinstance(dim, str) for dim in dims)
    if profile := _profile(runner):
        allowed = all(profile[0][i] <= n <= profile[2][i] for i, n in ((2, width), (3, height)))
    return (width, height) if pads and crosswise and allowed else (height, width)


def picture_as_input(
    runner: Runner, picture: Image.Image, size: Size | None = None
) -> tuple[dict[str, Any], Size]:
    """The model's input by name, and the height and width that the picture takes up in it."""
    if (preparation := preparation_in(runner.metadata)) is None:
        raise InputError(
            "the model does not record how a picture is prepared; export it through "
            "opgraft.deployable or from a config, and build any engine with opgraft, or give an "
            "array"
        )
    if len(runner.inputs) != 1 or len(dims := runner.inputs[0].shape or ()) != 4:
        inputs = "; ".join(map(str, runner.inputs))
        raise InputError(f"expected a model with one input of shape [B, 3, H, W], got {inputs}")
    info = runner.inputs[0]
    size = size or _size_for(runner, dims[2:], picture, preparation.fit == "pad")
    least_batch = profile[0][0] if (profile := _profile(runner)) else 1
    shape = (dims[0] if isinstance(dims[0], int) else max(least_batch, 1), 3, *size)
    check_shape(info, shape)
    prepared = prepare_picture(picture, preparation, size)
    images = np.ascontiguousarray(np.broadcast_to(prepared.array, shape), info.dtype)
    return {info.name: images}, prepared.filled


def run_picture(
    runner: Runner,
    picture: PathLike | Image.Image,
    *,
    score_threshold: float = 0.0,
    size: Size | None = None,
) -> PictureResults:
    """Prepares a picture, and runs a detector or a segmenter on it.

    Args:
        runner: A loaded model that records how a picture is prepared.
        picture: A JPEG or PNG file, or a Pillow image.
        score_threshold: The least score of a detection.
        size: The height and width to run a dynamic model at. The default is the size of the
            export's example, or an engine's usual size.

    Returns:
        The results, in the picture's own pixels.

    Example:
        >>> found = runtime.run_picture(opgraft.load("detector.onnx"), "photo.jpg")
        >>> found.name(found.labels[0])
        'cup'
    """
    if not 0 <= score_threshold <= 1:
        raise InputError(f"expected a score threshold from 0 to 1, got {score_threshold}")
    picture = as_viewed(picture) if isinstance(picture, Image.Image) else read_picture(picture)
    feeds, filled = picture_as_input(runner, picture, size)
    require_known_outputs([info.name for info in runner.outputs])
    names = class_names_in(runner.metadata) or ()
    return in_picture(runner.run(feeds), picture, filled, names, score_threshold)
