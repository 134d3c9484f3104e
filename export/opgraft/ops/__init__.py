"""The operators, as PyTorch functions with gradients."""

from .._errors import require_module as _require_module

_require_module("torch", "export")

from ._batch_norm import batch_norm, batch_norm_backward, batch_norm_forward  # noqa: E402
from ._box_iou_rotated import box_iou_rotated  # noqa: E402
from ._deform_conv2d import deform_conv2d  # noqa: E402
from ._masked_columns import masked_col2im, masked_im2col  # noqa: E402
from ._masked_conv2d import masked_conv2d  # noqa: E402
from ._ms_deform_attn import ms_deform_attn  # noqa: E402
from ._nms import batched_nms, nms, nms_padded, nms_rotated  # noqa: E402
from ._temporal_interlace import temporal_interlace  # noqa: E402
from ._tin_shift import tin_shift  # noqa: E402

__all__ = [
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_forward",
    "batched_nms",
    "box_iou_rotated",
    "deform_conv2d",
    "masked_col2im",
    "masked_conv2d",
    "masked_im2col",
    "ms_deform_attn",
    "nms",
    "nms_padded",
    "nms_rotated",
    "temporal_interlace",
    "tin_shift",
]
