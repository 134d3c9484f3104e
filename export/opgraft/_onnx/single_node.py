"""A model of one node."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from .._native import DOMAIN_VERSION, DTYPE_CODES, UNKNOWN, Op
from . import bodies


def input_names(op: Op, count: int) -> list[str]:
    """The items of a list are numbered."""
    first = len(op.inputs) - 1
    args = enumerate(map(op.input, range(count)))
    return [f"{arg.name}_{i - first}" if arg.is_list else arg.name for i, arg in args]


def single_node_model(
    op: Op,
    tensors: Sequence[tuple[str, Sequence[int]]],
    attrs: Sequence[Any],
    dynamic: Sequence[Mapping[int, str]] = (),
    with_body: bool = True,
) -> onnx.ModelProto:
    """`tensors` gives each input's dtype and shape, and `dynamic` the names of its dynamic axes."""
    dynamic = dynamic or [{}] * len(tensors)
    specs, inputs = [], []
    names = input_names(op, len(tensors))
    for name, (dtype, shape), axes in zip(names, tensors, dynamic, strict=True):
        specs.append((dtype, [UNKNOWN if i in axes else size for i, size in enumerate(shape)]))
        dims = [axes.get(i, size) for i, size in enumerate(shape)]
        inputs.append(helper.make_tensor_value_info(name, DTYPE_CODES[dtype], dims))
    plan = op.plan(specs, attrs)
    outputs = [
        helper.make_tensor_value_info(
            arg.name, DTYPE_CODES[dtype], [d if isinstance(d, int) else None for d in dims]
        )
        for arg, dtype, dims in zip(op.outputs, plan.output_dtypes, plan.output_shapes, strict=True)
    ]
    domain, opset = op.library.domain, bodies.least_opset(tensors[op.data][0])
    node = helper.make_node(
        op.node_types[0],
        names,
        [value.name for value in outputs],
        name=op.name,
        domain=domain,
        **bodies.node_attributes(op, attrs),
    )
    use = bodies.Use([shape for _, shape in tensors], dynamic, attrs)
    model = helper.make_model(
        helper.make_graph([node], op.name, inputs, outputs),
        ir_version=bodies.LEAST_IR_VERSION,
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid(domain, DOMAIN_VERSION)],
        functions=[bodies.body(op, opset, use)] if with_body else [],
    )
    helper.set_model_props(model, bodies.metadata_for([op]))
    return model
