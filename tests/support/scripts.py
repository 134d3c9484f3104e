"""Wrong bodies."""

from onnxscript import opset18 as op
from onnxscript import script


@script()
def unshifted(input, shift):
    return op.Identity(input)
