"""The operators, as PyTorch functions with gradients."""

from .._errors import require_module as _require_module

_require_module("torch", "export")

from ._batch_norm import batch_norm, batch_norm_backward, batch_norm_forward  # noqa: E402
from ._masked_columns import masked_col2im, masked_im2col  # noqa: E402
from ._masked_conv2d import masked_conv2d  # noqa: E402
from ._temporal_interlace import temporal_interlace  # noqa: E402
from ._tin_shift import tin_shift  # noqa: E402

__all__ = [
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_forward",
    "masked_col2im",
    "masked_conv2d",
    "masked_im2col",
    "temporal_interlace",
    "tin_shift",
]
