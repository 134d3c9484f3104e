"""Running ONNX files and engines, and building engines. Nothing here imports torch."""

from .._onnx.pictures import Preparation
from .._onnx.recorded import class_names_in, preparation_in
from .._onnx.tensors import TensorInfo
from ._arrays import DeviceArray
from ._build import BuildReport, build_engine
from ._drawing import draw_results
from ._load import load
from ._masks import paste_masks
from ._picture_results import PictureResults
from ._pictures import prepare_picture, read_picture
from ._placement import Placement
from ._run_picture import run_picture
from ._runner import Runner

__all__ = [
    "BuildReport",
    "DeviceArray",
    "PictureResults",
    "Placement",
    "Preparation",
    "Runner",
    "TensorInfo",
    "build_engine",
    "class_names_in",
    "draw_results",
    "load",
    "paste_masks",
    "preparation_in",
    "prepare_picture",
    "read_picture",
    "run_picture",
]
