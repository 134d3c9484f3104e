"""What the checks know of an INT8 file."""

from collections.abc import Mapping

import onnx

from .model import all_nodes, metadata_of

# Metadata: the relative L2 error against float32 that `quantize` measured.
INT8_ERROR = "ai.opgraft.int8_error"

# A value that rounds the other way moves by a whole step, and the next layers spread that. So two
# right runtimes can differ by about as much as either does from float32.
_LEAST_TOLERANCE, _MARGIN, _MOST_TOLERANCE = 0.1, 2, 0.5


def is_quantized(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in all_nodes(model))


def metadata_with_error(model: onnx.ModelProto) -> dict[str, str]:
    """A file that another tool quantised is given an error of 0."""
    return ({INT8_ERROR: "0"} if is_quantized(model) else {}) | metadata_of(model)


def int8_tolerance(metadata: Mapping[str, str]) -> float:
    """0 for a model that is not quantised."""
    if INT8_ERROR not in metadata:
        return 0.0
    try:
        measured = float(metadata[INT8_ERROR])
    except ValueError:  # edited since
        measured = 0.0
    return round(min(max(_LEAST_TOLERANCE, _MARGIN * measured), _MOST_TOLERANCE), 2)
