"""A model of one node, made without torch."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from .._native import DOMAIN, DOMAIN_VERSION, DTYPE_CODES, UNKNOWN, Op, library
from . import _bodies


def single_node_model(
    op: Op, tensors: Sequence[tuple[str, Sequence[int | str]]], attrs: Sequence[Any]
) -> onnx.ModelProto:
    """`tensors` gives each input's dtype and shape. A string is a dynamic dimension."""
    specs = [
        (dtype, [UNKNOWN if isinstance(d, str) else d for d in dims]) for dtype, dims in tensors
    ]
    plan = library().plan(op, specs, attrs)
    inputs = [
        helper.make_tensor_value_info(arg.name, DTYPE_CODES[dtype], dims)
        for arg, (dtype, dims) in zip(op.inputs, tensors, strict=True)
    ]
    outputs = [
        helper.make_tensor_value_info(
            arg.name, DTYPE_CODES[dtype], [d if isinstance(d, int) else None for d in dims]
        )
        for arg, dtype, dims in zip(op.outputs, plan.output_dtypes, plan.output_shapes, strict=True)
    ]
    node = helper.make_node(
        op.onnx_type or op.name,
        [value.name for value in inputs],
        [value.name for value in outputs],
        name=op.name,
        domain=DOMAIN,
        **_bodies.node_attributes(op, attrs),
    )
    opset = _bodies.least_opset(tensors[0][0])
    return helper.make_model(
        helper.make_graph([node], op.name, inputs, outputs),
        ir_version=_bodies.LEAST_IR_VERSION,
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)],
        functions=[_bodies.function(op, opset)],
    )
