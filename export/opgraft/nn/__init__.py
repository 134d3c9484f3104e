"""The operators, as PyTorch modules."""

from .. import ops as _ops  # noqa: F401  (first, as it says which extra provides torch)
from ._batch_norm import BatchNorm, SyncBatchNorm
from ._convert import convert_sync_batchnorm
from ._deform_conv2d import DeformConv2d, DeformConv2dPack, ModulatedDeformConv2dPack
from ._masked_conv2d import MaskedConv2d
from ._temporal import TemporalInterlace, TINShift

__all__ = [
    "BatchNorm",
    "DeformConv2d",
    "DeformConv2dPack",
    "MaskedConv2d",
    "ModulatedDeformConv2dPack",
    "SyncBatchNorm",
    "TINShift",
    "TemporalInterlace",
    "convert_sync_batchnorm",
]
