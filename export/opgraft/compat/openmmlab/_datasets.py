"""What a config's test dataset says of the classes, and of how a picture is prepared."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._onnx.pictures import Preparation
from ._building import library_of, type_name
from ._libraries import import_library

_RESIZES = {"Resize", "FixScaleResize", "FixShapeResize", "ResizeShortestEdge", "ResizeToMultiple"}
_PADS = {"Pad", "RandomCenterCropPad"}
# These leave a picture's pixels as they are.
_NEUTRAL = {"LoadImageFromFile", "LoadImageFromNDArray", "ConvertBoxType", "ConvertMask2BoxType"}
_LARGEST_STRIDE = 32  # of the usual backbones

_log = logging.getLogger("opgraft")


def _datasets(config: Any) -> list[Mapping[str, Any]]:
    """The test dataset, and then each one that it wraps."""
    loaders = (config.get(f"{name}_dataloader") for name in ("test", "val"))
    inner, found = next(filter(None, loaders), None), []
    while inner := inner[0] if isinstance(inner, list | tuple) else inner:
        found.append(inner)
        inner = inner.get("dataset") or inner.get("datasets")
    return found[1:]


def _pipeline(config: Any) -> Sequence[Mapping[str, Any]]:
    steps = [step for dataset in _datasets(config)[::-1] for step in dataset.get("pipeline") or ()]
    return steps or config.get("test_pipeline") or ()


def _names_in(holder: Any, key: str = "classes") -> list[str] | None:
    names = holder.get(key) if isinstance(holder, Mapping) else None
    if isinstance(names, str):  # mmengine reads a file of that name, if there is one
        return Path(names).read_text("utf-8-sig").splitlines() if Path(names).is_file() else [names]
    if isinstance(names, list | tuple) and all(isinstance(name, str | int) for name in names):
        return list(map(str, names)) or None
    return None


def _dataset_names(config: Any) -> list[str] | None:
    for dataset in _datasets(config):
        if names := _names_in(dataset.get("metainfo")):
            return names
    if not (datasets := _datasets(config)):
        return None
    kind = datasets[-1].get("type")
    if isinstance(kind, str):
        kind = import_library(library_of(config), "registry").DATASETS.get(kind)
    return _names_in(getattr(kind, "METAINFO", None))


def class_names(config: Any, meta: Mapping[str, Any], model: torch.nn.Module) -> list[str] | None:
    """The checkpoint's, or else the dataset's, if there is one for each of the model's classes."""
    names = _names_in(meta.get("dataset_meta")) or _names_in(meta, "CLASSES")
    origin = "the checkpoint" if names else "the config's dataset"
    names = names or _dataset_names(config)
    heads = (module for path, module in model.named_modules() if "head" in path)
    counts = [n for head in heads if isinstance(n := getattr(head, "num_classes", None), int)]
    if names and counts and len(names) != max(counts):
        _log.warning(
            "%s names %d classes and the model has %d, so the file records no names",
            *(origin, len(names), max(counts)),
        )
        return None
    return names


def _keeps_ratio(step: Mapping[str, Any]) -> bool:
    name = type_name(step)
    return bool(step.get("keep_ratio", name not in ("Resize", "FixShapeResize")))


def _pad_color(step: Mapping[str, Any]) -> tuple[float, float, float]:
    value = step.get("pad_val", 0)
    value = value.get("img", 0) if isinstance(value, Mapping) else value
    first, second, third = value if isinstance(value, Sequence) else [value] * 3
    return first, second, third


def _is_known(step: Mapping[str, Any]) -> bool:
    name = type_name(step)
    if not step.get("color_type", "color").startswith("color"):
        return False
    if name in _PADS:
        return bool(step.get("padding_mode", "constant") == "constant")
    return name in _RESIZES | _NEUTRAL or name.endswith("Annotations") or name.startswith("Pack")


def adjusted(preparation: Preparation, config: Any) -> Preparation | None:
    """With the fit and the padding of the test pipeline. None if that does anything else."""
    for step in _pipeline(config):
        name = type_name(step)
        if not _is_known(step):
            _log.warning(
                "opgraft cannot repeat the test pipeline's %s, so the file does not record how a "
                "picture is prepared, and takes arrays only",
                name,
            )
            return None
        if name in _RESIZES and not _keeps_ratio(step):
            preparation = dataclasses.replace(preparation, fit="stretch")
        if name == "Pad" or (name == "FixShapeResize" and _keeps_ratio(step)):
            preparation = dataclasses.replace(preparation, pad_value=_pad_color(step))
    return preparation


def rounded_size(height: int, width: int) -> tuple[int, int]:
    rows, columns = (math.ceil(side / _LARGEST_STRIDE) for side in (height, width))
    return rows * _LARGEST_STRIDE, columns * _LARGEST_STRIDE


def usual_size(config: Any) -> tuple[int, int] | None:
    """A height and width that hold what the test pipeline makes of a landscape picture."""
    size = None
    for step in _pipeline(config):
        name, scale = type_name(step), step.get("scale")
        if name in ("Resize", "FixScaleResize") and scale:
            width, height = (scale, scale) if isinstance(scale, int) else scale
            size = rounded_size(min(width, height), max(width, height))
            size = size if _keeps_ratio(step) else (height, width)
        elif name == "FixShapeResize":
            size = step["height"], step["width"]
        elif name == "Pad" and step.get("size"):
            size = step["size"][1], step["size"][0]
    return size
