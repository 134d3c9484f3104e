"""mmcv's autograd function, as our operator."""

from typing import Any

from torch import Tensor

from . import function, mmcv


def _refine(ctx: Any, features: Tensor, boxes: Tensor, *rest: Any) -> Tensor:
    return function.rotated_feature_align(features, mmcv.for_each_pixel(boxes, features), *rest)


FORWARDS = {("mmcv.ops.rotated_feature_align", "RotatedFeatureAlignFunction"): _refine}
