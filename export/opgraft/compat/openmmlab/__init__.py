"""OpenMMLab configs, and the segmenters and recognisers that they describe."""

from ... import _torch  # noqa: F401  (first, as it says which extra provides torch)
from ._building import build_model, read_config
from ._exportable import exportable
from ._recognizer import Recognizer
from ._segmenter import Segmenter

__all__ = ["Recognizer", "Segmenter", "build_model", "exportable", "read_config"]
