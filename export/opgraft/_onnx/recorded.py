"""Reads class names and a preparation from a file's metadata, which may have been edited."""

import json
import math
from collections.abc import Mapping
from typing import Any

from .._errors import InputError, require_choice, summary
from .pictures import CLASS_NAMES, PREPARATION, Preparation


def _numbers(name: str, values: Any, count: int) -> Any:
    if len(values) != count or not all(map(math.isfinite, values)):
        raise ValueError(f"expected {count} finite numbers for {name}, got {values}")
    return tuple(values)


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
    if PREPARATION not in metadata:
        return None
    try:
        fields = json.loads(metadata[PREPARATION])
        for name in {"pad_value", "mean", "std"} & fields.keys():
            fields[name] = _numbers(name, fields[name], 3)
        found = Preparation(**fields)
        require_choice("channels", found.channels, ("rgb", "bgr"))
        require_choice("fit", found.fit, ("pad", "stretch"))
        if not all(_numbers("scale and std", [found.scale, *found.std], 4)):
            raise ValueError("expected scale and std not to be 0")
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the model's {PREPARATION} is not valid: {summary(error)}") from error
    return found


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
