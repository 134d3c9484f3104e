"""From PyTorch models, and other tools' exports, to our ONNX files."""

from ._convert import ConvertReport, convert_onnx
from ._export import to_onnx
from ._quantization import QuantizeReport, quantize
from ._report import Check, ExportReport, Finding

__all__ = [
    "Check",
    "ConvertReport",
    "ExportReport",
    "Finding",
    "QuantizeReport",
    "convert_onnx",
    "quantize",
    "to_onnx",
]
