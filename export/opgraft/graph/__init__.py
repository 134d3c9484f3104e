"""From PyTorch models, and other tools' exports, to our ONNX files."""

from ._convert import ConvertReport, convert_onnx
from ._export import to_onnx
from ._report import Check, ExportReport, Finding

__all__ = ["Check", "ConvertReport", "ExportReport", "Finding", "convert_onnx", "to_onnx"]
