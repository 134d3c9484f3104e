"""Running ONNX files and engines, and building engines. Nothing here imports torch."""

from .._onnx.tensors import TensorInfo
from ._arrays import DeviceArray
from ._build import BuildReport, build_engine
from ._load import load
from ._masks import paste_masks
from ._placement import Placement
from ._runner import Runner

__all__ = [
    "BuildReport",
    "DeviceArray",
    "Placement",
    "Runner",
    "TensorInfo",
    "build_engine",
    "load",
    "paste_masks",
]
