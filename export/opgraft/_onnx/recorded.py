"""Reads what pictures.py describes from a file's metadata, which may have been edited."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .._core.errors import InputError, summary
from .pictures import (
    CLASS_NAMES,
    FRAMES,
    POSTPROCESSING,
    PREPARATION,
    Frames,
    Postprocessing,
    Preparation,
    Resize,
)

Parsed = TypeVar("Parsed")


def _parsed(make: Callable[..., Parsed], text: str, origin: object) -> Parsed:
    try:
        if not isinstance(fields := json.loads(text), dict):
            raise InputError("expected a JSON object")
        return make(**fields)
    except (TypeError, ValueError) as error:
        raise InputError(f"{origin} is not valid: {summary(error)}") from error


def _preparation(resize: Any = None, **fields: Any) -> Preparation:
    if isinstance(resize, list):
        resize = [Resize(**step) for step in resize]
    return Preparation(resize=resize, **fields)


def parse_preparation(text: str, origin: object) -> Preparation:
    return _parsed(_preparation, text, origin)


_remembered = functools.lru_cache(64)(_parsed)  # as every frame of a video asks again


def recorded(make: Callable[..., Parsed], metadata: Mapping[str, str], key: str) -> Parsed | None:
    return _remembered(make, metadata[key], f"the model's {key}") if key in metadata else None


def postprocessing_in(metadata: Mapping[str, str]) -> Postprocessing:
    return recorded(Postprocessing, metadata, POSTPROCESSING) or Postprocessing()


def frames_in(metadata: Mapping[str, str]) -> Frames | None:
    return recorded(Frames, metadata, FRAMES)


def preparation_in(metadata: Mapping[str, str]) -> Preparation | None:
    """Reads how a model wants its pictures prepared.

    Args:
        metadata: A runner's `metadata`.

    Returns:
        The preparation, or None if the model records none.

    Example:
        >>> runtime.preparation_in(opgraft.load("detector.onnx").metadata).channels
        'rgb'
    """
    return recorded(_preparation, metadata, PREPARATION)


def class_names_in(metadata: Mapping[str, str]) -> list[str] | None:
    """Reads the class names that a model records.

    Args:
        metadata: A runner's `metadata`.

    Returns:
        The name of each label, or None if the model records no names.

    Example:
        >>> runtime.class_names_in(opgraft.load("detector.onnx").metadata)[1:3]
        ['person', 'bicycle']
    """
    if CLASS_NAMES not in metadata:
        return None
    try:
        names = json.loads(metadata[CLASS_NAMES])
    except ValueError:
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"the model's {CLASS_NAMES} is not a JSON list of strings")
    return names


def is_from_ultralytics(metadata: Mapping[str, str]) -> bool:
    """Each of its releases since 8.0 records these, whoever it names as the author."""
    return {"task", "names", "stride", "imgsz"} <= metadata.keys()
