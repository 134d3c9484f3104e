"""Each node's body: a function that says in standard operators what the node computes.

A body is an onnxscript function in the operator's `body` module, or else is traced from its PyTorch
reference. A scripted one must hold from opset 18 on, for every dtype and rank. It may branch only
on whether an integer attribute equals a constant, so that inlining can resolve the branch.

Two more scripts may stand beside it. `<name>_item` is needed where the last input is a list: it
gets each item, and its results, joined along their first axis, are the body's last inputs. For a
built-in operator, `<name>_on_rtx` takes the body's place in TensorRT-RTX, which cannot build that
or would not fuse it. It is stored only at an opset at which ONNX Runtime could not load the body.
"""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import onnx
from onnx import helper

from .._errors import InputError
from .._libraries import PACKAGE
from .._native import DOMAIN, Op
from .._registry import find, part
from .inline import expand
from .model import EXTENSIONS
from .scripts import constants_as_tensors, scopes, standalone

LEAST_IR_VERSION = 10

# TensorRT's parser prefers the body to a loaded plugin unless the node names the plugin.
_PLUGIN_ATTRS = ("plugin_namespace", "plugin_version")
# The opset from which ONNX Runtime's CPU provider has no kernel for a standard operator.
_LACKING_FROM = {"RoiAlign": 22}


@dataclass(frozen=True)
class Use:
    """What a traced body depends on: one node's input shapes, dynamic axes and attributes."""

    shapes: Sequence[Sequence[int]]
    dynamic: Sequence[Collection[int]]
    attrs: Sequence[Any]


def node_attributes(op: Op, values: Sequence[Any]) -> dict[str, Any]:
    """A node's attributes, from values in the descriptor's order."""
    attrs: dict[str, Any] = {}
    for attr, value in zip(op.attrs, values, strict=True):
        kind = float if attr.is_real else int
        attrs[attr.name] = list(map(kind, value)) if attr.is_list else kind(value)
    return attrs | dict(zip(_PLUGIN_ATTRS, (op.library.domain, str(op.version)), strict=True))


def least_opset(dtype: str) -> int:
    """Convolution and pooling took bfloat16 only from opset 22."""
    return 22 if dtype == "bfloat16" else 18


def metadata_for(ops: Iterable[Op]) -> dict[str, str]:
    """What a file with these operators has to say of their extensions."""
    used = (op.library for op in ops if op.library.package != PACKAGE)
    packages = {library.domain: library.package for library in used}
    return {EXTENSIONS: json.dumps(packages, sort_keys=True)} if packages else {}


def _over_list(
    main: onnx.FunctionProto, item: onnx.FunctionProto, count: int
) -> onnx.FunctionProto:
    """`main`, as a function of `count` items."""
    fixed, joined = main.input[: -len(item.output)], main.input[-len(item.output) :]
    items, nodes = [f"item_{i}" for i in range(count)], []
    for name in items:
        results = [f"{name}_{each}" for each in joined]
        nodes += expand(helper.make_node(item.name, [name], results, name), item)
    for each in joined:
        nodes.append(helper.make_node("Concat", [f"{i}_{each}" for i in items], [each], axis=0))
    return onnx.FunctionProto(
        input=[*fixed, *items],
        output=main.output,
        node=[*nodes, *main.node],
        attribute=[*main.attribute, *item.attribute],
        attribute_proto=[*main.attribute_proto, *item.attribute_proto],
    )


def _scripted(op: Op, script: Any, tensors: int) -> onnx.FunctionProto:
    source = standalone(script)
    if op.inputs[-1].is_list:
        if (item := getattr(part(op, "body"), f"{op.name}_item", None)) is None:
            raise InputError(f"{op.name}: a scripted body of a list needs {op.name}_item beside it")
        source = _over_list(source, standalone(item), tensors - len(op.inputs) + 1)
    if source.attribute_proto or not {attr.name for attr in op.attrs}.issuperset(source.attribute):
        raise InputError(
            f"{op.name}: a scripted body takes only the descriptor's attributes, with no defaults"
        )
    if (len(source.input), len(source.output)) != (tensors, len(op.outputs)):
        raise InputError(
            f"{op.name}: expected its body to have the descriptor's inputs and outputs"
        )
    return source


def body(op: Op, opset: int, use: Use | None = None) -> onnx.FunctionProto:
    """It has the operator's first node type. A scripted one needs `use` only to count a list."""
    if script := getattr(part(op, "body"), op.name, None):
        source = _scripted(op, script, len(use.shapes if use else op.inputs))
        op_types = {node.op_type for scope in scopes(source) for node in scope.node}
        lacking = any(opset >= _LACKING_FROM.get(each, math.inf) for each in op_types)
        if lacking and (second := getattr(part(op, "body"), f"{op.name}_on_rtx", None)):
            source = _scripted(op, second, len(op.inputs))
    else:
        source = import_module(f"{PACKAGE}._torch.traced_body").trace(op, opset, use)
    return _as_body(op, opset, source)


def body_with_inputs(op: Op, node_type: str, opset: int, inputs: int) -> onnx.FunctionProto:
    """A built-in operator's, which is scripted."""
    function = body(op, opset, Use([()] * inputs, (), ()))
    function.name = node_type
    return function


def use_bodies_for_rtx(model: onnx.ModelProto) -> None:
    """Replaces those that have a form for TensorRT-RTX, in place."""
    for function in model.functions:
        op = find(function.domain, function.name) if function.domain == DOMAIN else None
        if op and (script := getattr(part(op, "body"), f"{op.name}_on_rtx", None)):
            opset = next(each.version for each in function.opset_import if not each.domain)
            function.CopyFrom(_as_body(op, opset, _scripted(op, script, len(op.inputs))))


def _as_body(op: Op, opset: int, source: onnx.FunctionProto) -> onnx.FunctionProto:
    function = helper.make_function(
        op.library.domain,
        op.node_types[0],
        source.input,
        source.output,
        source.node,
        [helper.make_opsetid("", opset)],
        [*(attr.name for attr in op.attrs), *_PLUGIN_ATTRS],
    )
    constants_as_tensors(function)
    return function


class Bodies:
    """Those of one file. Nodes of one operator have one type if their bodies are the same."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._variants: dict[Op, list[onnx.FunctionProto]] = {}

    def node_type(self, op: Op, use: Use | None = None) -> str:
        for other in self._variants:
            if other is not op and not set(other.node_types).isdisjoint(op.node_types):
                raise InputError(
                    f"{other.library.package} and {op.library.package} both have a node type "
                    f"{op.node_types[0]}, which TensorRT cannot tell apart in one file; give one "
                    "another onnx_type"
                )
        variants, function = self._variants.setdefault(op, []), body(op, self._opset, use)
        if function not in variants:
            variants.append(function)
        if len(variants) > len(op.node_types):
            raise InputError(
                f"the model calls {op.name} in more than {len(op.node_types)} ways that each need "
                "a body of their own; raise max_bodies in its descriptor"
            )
        return op.node_types[variants.index(function)]

    def functions(self) -> list[onnx.FunctionProto]:
        named = []
        for op, variants in self._variants.items():
            for node_type, variant in zip(op.node_types, variants, strict=False):
                named.append(function := onnx.FunctionProto())
                function.CopyFrom(variant)
                function.name = node_type
        return sorted(named, key=lambda function: function.name)

    def metadata(self) -> dict[str, str]:
        return metadata_for(self._variants)
