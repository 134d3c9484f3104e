"""How each of mmcv's and mmdeploy's nodes is written as ours."""

from collections.abc import Callable
from typing import Any

import onnx
from onnx import TensorProto, helper

from .._errors import InputError
from .._native import DOMAIN, library
from . import _bodies

# mmcv before 1.3.12 wrote no domain.
DOMAINS = ("mmcv", "mmdeploy", "")


class Replacement:
    """The nodes that stand for one old node. The standard ones hold from opset 9 on."""

    def __init__(
        self, old: onnx.NodeProto, name: str, inputs: int, input_types: dict[str, int]
    ) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.name, self._old, self._types = name, old, input_types
        self._attrs = {attr.name: helper.get_attribute_value(attr) for attr in old.attribute}
        self.inputs = [*old.input, *[""] * inputs][:inputs]

    def refuse(self, reason: str) -> InputError:
        return InputError(f"cannot convert {self.name} ({self._old.op_type}): {reason}")

    def numbers(self, name: str, default: float, count: int) -> list[Any]:
        """An attribute as a list. Exporters wrote one number or several."""
        given = self._attrs.get(name, default)
        values = given if isinstance(given, list) else [given]
        if len(values) not in (1, count) or not all(
            isinstance(v, type(default) | int) for v in values
        ):
            raise self.refuse(f"its attribute {name} is {given!r}")
        return values * (count // len(values))

    def add(self, op_type: str, *inputs: str, **attrs: Any) -> str:
        output = f"{self._old.output[0]}/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attrs))
        return output

    def filled(self, shape: str, number: float, element_type: int = TensorProto.FLOAT) -> str:
        return self.add(
            "ConstantOfShape", shape, value=helper.make_tensor("", element_type, [1], [number])
        )

    def constant(self, element_type: int, number: float) -> str:
        return self.add("Constant", value=helper.make_tensor("", element_type, [1], [number]))

    def type_of(self, name: str) -> int:
        return self._types.get(name) or TensorProto.FLOAT

    def finish(self, op_name: str, inputs: list[str], *attrs: Any) -> None:
        op = library().ops[op_name]
        settings = _bodies.node_attributes(op, attrs)
        node = helper.make_node(
            op.onnx_type or "", inputs, self._old.output[:1], self.name, domain=DOMAIN, **settings
        )
        self.nodes.append(node)


def _masked_conv2d(new: Replacement) -> None:
    features, mask, weight, bias = new.inputs
    if not (features and mask and weight):
        raise new.refuse("it needs features, a mask and a weight")
    above = new.add(
        "Greater", new.add("Cast", mask, to=TensorProto.FLOAT), new.constant(TensorProto.FLOAT, 0)
    )
    if not bias:
        outputs = new.add("Gather", new.add("Shape", weight), new.constant(TensorProto.INT64, 0))
        bias = new.filled(outputs, 0, new.type_of(weight))
    inputs = [features, new.add("Cast", above, to=TensorProto.INT32), weight, bias]
    new.finish(
        "masked_conv2d",
        inputs,
        new.numbers("stride", 1, 2),
        new.numbers("padding", 0, 2) * 2,
        [1, 1],
        1,
        0,
    )


def _sync_batch_norm(new: Replacement) -> None:
    """mmcv writes this node in training mode. A deployed model wants the running statistics."""
    input, mean, var, weight, bias = new.inputs
    if not (input and mean and var):
        raise new.refuse("it has no running statistics")
    parameters = [
        new.add("Cast", name, to=TensorProto.FLOAT)
        if name
        else new.filled(new.add("Shape", mean), absent)
        for name, absent in ((mean, 0), (var, 1), (weight, 1), (bias, 0))
    ]
    new.finish("batch_norm", [input, *parameters], new.numbers("eps", 1e-5, 1)[0], 0, 0, 0)


# The number of inputs, and the function that writes the replacement.
CONVERTERS: dict[str, tuple[int, Callable[[Replacement], None]]] = {
    "MMCVMaskedConv2d": (4, _masked_conv2d),
    "MMCVSyncBatchNorm": (5, _sync_batch_norm),
}
