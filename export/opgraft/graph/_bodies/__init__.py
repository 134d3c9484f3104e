"""Each node's function body in standard operators.

The module named after an operator gives `BODY`, in ONNX's text syntax, over the descriptor's input,
output and attribute names. `_text` can write that from expressions.

A body must hold from opset 18 on, for every dtype and rank. An `If`
must test `Equal` of two constants, so that it can be resolved when the body is inlined.
"""

from importlib import import_module
from typing import Any

import onnx
import onnx.parser

from ..._native import DOMAIN, Op

LEAST_IR_VERSION = 10

# TensorRT's parser prefers the body to a loaded plugin unless the node names the plugin.
_PLUGIN_ATTRS = ("plugin_namespace", "plugin_version")


def node_attributes(op: Op, values: Any) -> dict[str, Any]:
    """A node's attributes, from values in the descriptor's order."""
    kinds: dict[str, Any] = {"int": int, "float": float, "ints": list}
    attrs = {a.name: kinds[a.type](value) for a, value in zip(op.attrs, values, strict=True)}
    return attrs | dict(zip(_PLUGIN_ATTRS, (DOMAIN, str(op.version)), strict=True))


def least_opset(dtype: str) -> int:
    """Convolution and pooling took bfloat16 only from opset 22."""
    return 22 if dtype == "bfloat16" else 18


def function(op: Op, opset: int) -> onnx.FunctionProto:
    attrs = ", ".join([*(attr.name for attr in op.attrs), *_PLUGIN_ATTRS])
    inputs, outputs = (", ".join(arg.name for arg in args) for args in (op.inputs, op.outputs))
    return onnx.parser.parse_function(
        f'<domain: "{DOMAIN}", opset_import: ["": {opset}]>\n'
        f"{op.onnx_type} <{attrs}> ({inputs}) => ({outputs})\n"
        f"{{{import_module(f'.{op.name}', __name__).BODY}}}"
    )
