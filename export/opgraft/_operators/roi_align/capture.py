"""mmcv's autograd functions, as our operators."""

from typing import Any

from torch import Tensor

from ..._torch.arguments import IntPair
from . import function, mmcv


def _roi_align(
    ctx: Any,
    input: Tensor,
    rois: Tensor,
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    given = input, rois, output_size, spatial_scale, sampling_ratio, aligned
    return function.roi_align(*given, mode=pool_mode)


def _roi_align_rotated(ctx: Any, *given: Any) -> Tensor:
    return function.roi_align_rotated(*given)


def _rotation_invariant(
    ctx: Any,
    features: Tensor,
    rois: Tensor,
    out_size: IntPair,
    spatial_scale: float,
    num_samples: int = 0,
    num_orientations: int = 8,
    clockwise: bool = False,
) -> Tensor:
    given = features, rois, out_size, spatial_scale, num_samples, False, clockwise
    return mmcv.turn_orientations(function.roi_align_rotated(*given), rois, num_orientations)


def _deform_roi_pool(ctx: Any, input: Tensor, rois: Tensor, offset: Any, *rest: Any) -> Tensor:
    given = None if offset is None or offset.dim() == 1 else offset
    return function.deform_roi_pool(input, rois, given, *rest)


FORWARDS = {
    ("mmcv.ops.deform_roi_pool", "DeformRoIPoolFunction"): _deform_roi_pool,
    ("mmcv.ops.roi_align", "RoIAlignFunction"): _roi_align,
    ("mmcv.ops.roi_align_rotated", "RoIAlignRotatedFunction"): _roi_align_rotated,
    ("mmcv.ops.riroi_align_rotated", "RiRoIAlignRotatedFunction"): _rotation_invariant,
}
