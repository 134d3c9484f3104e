"""Chooses what stands for a config's model in an export."""

from collections.abc import Mapping
from typing import Any

import torch

from ..._errors import InputError
from ...graph._library_model import LibraryModel
from ..detectors import deployable
from ._datasets import adjusted, class_names
from ._recognizer import Recognizer
from ._segmenter import Segmenter

_WRAPPERS: dict[str, type[Segmenter | Recognizer]] = {"mmseg": Segmenter, "mmaction": Recognizer}


def exportable(
    model: torch.nn.Module,
    config: Any,
    *,
    meta: Mapping[str, Any] | None = None,
    max_detections: int | None = None,
) -> LibraryModel:
    """A detector, segmenter or recogniser, with the class names and preparation of its config.

    `meta` is the checkpoint's, whose class names come before those of the config's dataset.
    """
    packages = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    wrapper = next((_WRAPPERS[package] for package in packages if package in _WRAPPERS), None)
    if wrapper and max_detections is not None:
        raise InputError(f"{type(model).__name__} is not a detector; drop the limit on detections")
    wrapped = wrapper(model) if wrapper else deployable(model, max_detections=max_detections)
    wrapped.class_names = class_names(config, meta or {}, model)
    wrapped.preparation = wrapped.preparation and adjusted(wrapped.preparation, config)
    return wrapped
