"""A node's body, exported from the operator's PyTorch reference.

It computes in float32 and int64, between casts, so one body serves every dtype. It holds the node's
attributes and ranks as constants, and as few of its sizes as the reference allows.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch.export import Dim

from .._errors import InputError, summary
from .._native import DTYPE_CODES, Op
from .._onnx.bodies import Use
from .._onnx.model import graphs
from .._onnx.scripts import scopes
from .exporting import quiet_torch, sizes_of_one_stay_dynamic
from .reference import evaluate, reference_of

_INTEGER_ROLES = ("index", "long", "mask")
_CACHED_BODIES = 256

Shapes = tuple[tuple[int, ...], ...]


class _Reference(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return self._function(tensors)


def _export(module: _Reference, examples: list[torch.Tensor], dims: Any, opset: int) -> Any:
    with torch.no_grad(), sizes_of_one_stay_dynamic(), quiet_torch(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.export.export(module, (examples,), dynamic_shapes=(dims,))
        exported = torch.onnx.export(program, opset_version=opset, dynamo=True, verbose=False)
    assert exported is not None
    return exported.model_proto


def _exported(op: Op, opset: int, shapes: Shapes, dynamic: Shapes, attrs: Any) -> onnx.ModelProto:
    if (reference := reference_of(op)) is None:
        raise InputError(
            f"{op.name} has no body to export; give it a function of that name in "
            f"{op.library.package}/_operators/{op.folder}/reference.py"
        )
    module = _Reference(lambda tensors: evaluate(op, reference, tensors, attrs))
    examples = [
        torch.empty(
            shape, dtype=torch.int64 if op.input(i).role in _INTEGER_ROLES else torch.float32
        )
        for i, shape in enumerate(shapes)
    ]
    # Nodes can share a body if even their static sizes stay open. Those below 2 may broadcast.
    for static in (Dim.AUTO, Dim.STATIC):
        dims = [
            [
                Dim.DYNAMIC if axis in axes else static if size > 1 else Dim.STATIC
                for axis, size in enumerate(shape)
            ]
            for shape, axes in zip(shapes, dynamic, strict=True)
        ]
        try:
            model: onnx.ModelProto = _export(module, examples, dims, opset)
            return model
        except Exception as error:  # the reference may raise anything
            failure: BaseException = error
    while failure.__cause__:
        failure = failure.__cause__
    raise InputError(
        f"the reference of {op.name} cannot be exported as its body: {summary(failure)}. Write it "
        "with tensor operators alone: no .item(), and no `if` or loop on a tensor or a dynamic size"
    ) from failure


def _between_casts(op: Op, graph: onnx.GraphProto) -> onnx.FunctionProto:
    inputs = [f"input/{i}" for i in range(len(graph.input))]
    outputs = [f"output/{i}" for i in range(len(graph.output))]
    nodes = []
    for name, value in zip(inputs, graph.input, strict=True):
        nodes.append(
            helper.make_node("Cast", [name], [value.name], to=value.type.tensor_type.elem_type)
        )
    nodes += graph.node
    for index, (arg, name, value) in enumerate(zip(op.outputs, outputs, graph.output, strict=True)):
        like = next((i for i, each in enumerate(op.inputs) if each.role == arg.role), None)
        if like is None:
            dtype = DTYPE_CODES[op.signatures[0][len(op.inputs) + index]]
            nodes.append(helper.make_node("Cast", [value.name], [name], to=dtype))
        else:
            nodes.append(helper.make_node("CastLike", [value.name, inputs[like]], [name]))
    return helper.make_function("", "", inputs, outputs, nodes, [])


def _hold_constants_as_nodes(model: onnx.ModelProto) -> None:
    """A function has no initializers."""
    for graph in reversed(list(graphs(model.graph))):
        nodes = []
        for tensor in graph.initializer:
            nameless = TensorProto()
            nameless.CopyFrom(tensor)
            nodes.append(helper.make_node("Constant", [], [tensor.name], value=nameless))
        nodes += graph.node
        del graph.node[:], graph.initializer[:], graph.value_info[:]
        graph.node.extend(nodes)


def _make_comparable(function: onnx.FunctionProto) -> None:
    """Numbers the values, and drops all that says how they came about."""
    names = {name: name for name in ["", *function.input, *function.output]}

    def rename(name: str) -> str:
        return names.setdefault(name, f"value_{len(names)}")

    for scope in scopes(function):
        if isinstance(scope, onnx.GraphProto):
            for value in [*scope.input, *scope.output]:
                value.name = rename(value.name)
                value.type.tensor_type.ClearField("shape")
                del value.metadata_props[:]
        for node in scope.node:
            for values in (node.input, node.output):
                values[:] = map(rename, list(values))
            node.ClearField("name")
            del node.metadata_props[:]
            for attr in (attr for attr in node.attribute if attr.HasField("t")):
                attr.t.ClearField("name")
                del attr.t.metadata_props[:]


@functools.lru_cache(_CACHED_BODIES)
def _traced(op: Op, opset: int, shapes: Shapes, dynamic: Shapes, attrs: Any) -> onnx.FunctionProto:
    values = [list(each) if isinstance(each, tuple) else each for each in attrs]
    model = _exported(op, opset, shapes, dynamic, values)
    for node in (node for graph in graphs(model.graph) for node in graph.node if node.domain):
        raise InputError(
            f"the reference of {op.name} needs {node.domain}::{node.op_type}, and a body can hold "
            "only standard operators"
        )
    _hold_constants_as_nodes(model)
    function = _between_casts(op, model.graph)
    _make_comparable(function)
    return function


def trace(op: Op, opset: int, use: Use) -> onnx.FunctionProto:
    """The result is shared, so it must not be changed."""
    shapes, dynamic = (tuple(map(tuple, each)) for each in (use.shapes, use.dynamic))
    attrs = tuple(tuple(v) if a.is_list else v for a, v in zip(op.attrs, use.attrs, strict=True))
    return _traced(op, opset, shapes, dynamic, attrs)
