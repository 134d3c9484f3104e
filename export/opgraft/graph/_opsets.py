"""Raises a file's opset."""

from pathlib import Path
from typing import Any

import onnx
import onnx.version_converter
from onnx import helper

from .._errors import InputError, summary
from .._native import DOMAIN
from .._onnx.bodies import LEAST_IR_VERSION, body_with_inputs
from .._onnx.model import all_nodes
from .._registry import find

_STANDARD = ("", "ai.onnx")
_LEAST_OPSET = 9
_WITH_RESIZE_MODES = 11


def opset_of(model: onnx.ModelProto | onnx.FunctionProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in _STANDARD), default=0)


def _keep_old_resizing(model: onnx.ModelProto) -> None:
    """The version converter leaves a Resize with the new defaults, which move the samples."""
    for node in (node for node in all_nodes(model) if node.op_type == "Resize" and not node.domain):
        modes = [attr for attr in node.attribute if attr.name == "mode"]
        old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        added = [helper.make_attribute(name, value) for name, value in old.items()]
        kept = [helper.make_attribute("mode", attr.s) for attr in modes]
        del node.attribute[:]
        node.attribute.extend([*kept, *added])


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The model's only functions are bodies. An extension's is taken to hold in a later opset."""
    functions = list(model.functions)
    del model.functions[:]
    raised = onnx.version_converter.convert_version(model, opset)
    if opset_of(model) < _WITH_RESIZE_MODES:
        _keep_old_resizing(raised)
    for function in functions:
        if op := find(function.domain, function.name) if function.domain == DOMAIN else None:
            function = body_with_inputs(op, function.name, opset, len(function.input))
        for entry in (entry for entry in function.opset_import if entry.domain in _STANDARD):
            entry.version = opset
        raised.functions.append(function)
    return raised


def raised(model: onnx.ModelProto, least: int, source: Path) -> onnx.ModelProto:
    """Consumes the model. Its weights also stop being inputs, as old exporters made them."""
    if (opset := opset_of(model)) < _LEAST_OPSET:
        raise InputError(f"{source} is in opset {opset}; opgraft needs {_LEAST_OPSET} or later")
    named: list[Any] = [*model.opset_import, *all_nodes(model)]
    for each in named:
        each.domain = "" if each.domain in _STANDARD else each.domain
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, LEAST_IR_VERSION)
    try:
        return _converted(model, least) if opset < least else model
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise InputError(
            f"cannot raise {source} from opset {opset} to {least}: {summary(error)}"
        ) from error
