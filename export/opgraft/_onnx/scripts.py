"""Turns an onnxscript function into one that calls no other, and that every runtime loads."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .inline import expand
from .model import subgraphs

Scope = onnx.FunctionProto | onnx.GraphProto


def scopes(scope: Scope) -> Iterator[Scope]:
    """A function or a graph, and all the graphs that are nested in it."""
    yield scope
    for node in scope.node:
        for nested in subgraphs(node):
            yield from scopes(nested)


def constants_as_tensors(function: onnx.FunctionProto) -> None:
    """In a function, ONNX Runtime 1.24 reads `value_ints` as having no shape, and refuses a Pad."""
    for node in (node for scope in scopes(function) for node in scope.node):
        for attr in node.attribute if node.op_type == "Constant" else ():
            if attr.name == "value_ints" and not attr.ref_attr_name:
                tensor = numpy_helper.from_array(np.array(attr.ints, np.int64))
                attr.CopyFrom(helper.make_attribute("value", tensor))


@functools.cache
def standalone(script: Any) -> onnx.FunctionProto:
    """The result is shared, so it must not be changed. Helpers are called by their own names."""
    function: onnx.FunctionProto = script.to_function_proto()
    numbers = itertools.count()
    for scope in reversed(list(scopes(function))):
        nodes = []
        for node in scope.node:
            if node.domain:
                node.name = f"{node.op_type.lstrip('_')}_{next(numbers)}"
                nodes += expand(node, standalone(script.function.__globals__[node.op_type]))
            else:
                nodes.append(node)
        del scope.node[:], scope.value_info[:]
        scope.node.extend(nodes)
    for node in (node for scope in scopes(function) for node in scope.node):
        node.ClearField("name")
        del node.metadata_props[:]
    return function
