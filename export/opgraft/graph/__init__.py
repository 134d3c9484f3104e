"""From PyTorch models to ONNX files."""

from ._export import to_onnx
from ._report import Check, ExportReport

__all__ = ["Check", "ExportReport", "to_onnx"]
