"""The operators, as PyTorch modules."""

from .. import ops as _ops  # noqa: F401  (first, as it says which extra provides torch)
from ._batch_norm import BatchNorm, SyncBatchNorm
from ._convert import convert_sync_batchnorm
from ._masked_conv2d import MaskedConv2d
from ._temporal import TemporalInterlace, TINShift

__all__ = [
    "BatchNorm",
    "MaskedConv2d",
    "SyncBatchNorm",
    "TINShift",
    "TemporalInterlace",
    "convert_sync_batchnorm",
]
