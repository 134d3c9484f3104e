"""mmdeploy's node, as ours."""

from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.onnx_types import TensorType as Tensor

from ...graph._replacement import Replacement
from .._scripts import INT64, real


@script()
def _typed(
    shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return op.Cast(shapes, to=INT64), op.Cast(starts, to=INT64), real(locations), real(weights)


def _attention(new: Replacement) -> list[str]:
    value, *rest = new.required("a value", "shapes", "starts", "locations", "weights")
    return new.ours("ms_deform_attn", value, *new.results(_typed, *rest))


CONVERTERS = {"MMCVMultiScaleDeformableAttention": _attention}
