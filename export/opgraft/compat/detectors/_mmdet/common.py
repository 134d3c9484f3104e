"""What the adapters of mmdetection's heads share."""

import copy
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from ...._errors import InputError
from .._agreement import Detections
from .._tails import suppress

Size = tuple[int, int]  # the input's height and width, before it is padded

# A head's adapter does the work of these.
PREDICTING = ("predict", "predict_by_feat", "_predict_by_feat_single", "_bbox_post_process")
_NMS_SETTINGS = {"type", "iou_threshold", "class_agnostic", "split_thr"}


def view_of(module: Any, **replaced: Any) -> Any:
    """A copy that shares the module's layers, except these. Call its methods, and not itself."""
    # Where layers are shared, torch.export passes proxies of modules, and cannot follow a copy.
    view = copy.copy(module.get_base() if hasattr(type(module), "get_base") else module)
    vars(view).update(replaced)
    return view


def require_greedy_nms(config: Mapping[str, Any] | None) -> None:
    """Of a test_cfg, at any depth."""
    for key, value in (config or {}).items():
        if key == "nms" and value is not None:
            if (kind := value.get("type", "nms")) not in ("nms", "nms_rotated"):
                raise InputError(f"the test_cfg asks for {kind}, which has no node; use nms")
            if unknown := value.keys() - _NMS_SETTINGS:
                raise InputError(f"the test_cfg's nms has {min(unknown)}, which has no adapter")
        elif isinstance(value, Mapping):
            require_greedy_nms(value)


def decode(coder: Any, priors: Tensor, deltas: Tensor, *more: Any, **options: Any) -> Tensor:
    """Runs a box coder on [..., D] tensors, as one long list.

    In an ONNX export mmdet's coders would turn to code that it no longer has, so they are not told.
    """
    untold = mock.patch.object(torch.onnx, "is_in_onnx_export", return_value=False)
    with untold if torch.onnx.is_in_onnx_export() else nullcontext():
        boxes = coder.decode(priors.flatten(0, -2), deltas.flatten(0, -2), *more, **options)
    flat: Tensor = get_box_tensor(boxes)
    return flat.reshape(*deltas.shape[:-1], flat.shape[-1])


def priors_of(generator: Any, maps: list[Tensor], **options: Any) -> list[Tensor]:
    sizes = [each.shape[2:] for each in maps]
    priors = generator.grid_priors(sizes, dtype=maps[0].dtype, device=maps[0].device, **options)
    return list(map(get_box_tensor, priors))


def large_enough(boxes: Tensor, config: Mapping[str, Any]) -> Tensor | None:
    """Which boxes pass the config's `min_bbox_size`, if it has one."""
    if (least := config.get("min_bbox_size", -1)) < 0:
        return None
    sides = boxes[..., 2:4] if boxes.shape[-1] == 5 else boxes[..., 2:] - boxes[..., :2]
    large: Tensor = sides.amin(-1) > least
    return large


def slots_for(own_limit: int | None, limit: int | None) -> int:
    limits = [each for each in (own_limit, limit) if each is not None and each > 0]
    if not limits:
        raise InputError("the test_cfg has no max_per_img; give max_detections")
    return min(limits)


def suppress_as(
    config: Any, boxes: Tensor, scores: Tensor, limit: int | None, **options: Any
) -> Detections:
    """Multi-class NMS with a test_cfg's thresholds."""
    return suppress(
        boxes,
        scores,
        config.nms.iou_threshold,
        slots_for(config.get("max_per_img"), limit),
        score_threshold=config.get("score_thr", 0),
        class_agnostic=config.nms.get("class_agnostic", False),
        **options,
    )


def best_candidates(
    config: Any,
    boxes: Tensor,
    scores: Tensor,
    factors: Tensor | None,
    limit: int | None,
    level_sizes: list[int] | None = None,
) -> Detections:
    """The usual tail of a one-stage head. Small boxes count towards `nms_pre`, and go after it."""
    if (large := large_enough(boxes, config)) is not None:
        factors = torch.where(large, 1.0 if factors is None else factors, math.nan)
    if (top_k := config.get("nms_pre", -1)) < 1:  # mmdet would then drop its worst candidate
        raise InputError(f"expected the test_cfg to have an nms_pre of at least 1, got {top_k}")
    return suppress_as(
        config, boxes, scores, limit, top_k=top_k, level_sizes=level_sizes, score_factors=factors
    )
