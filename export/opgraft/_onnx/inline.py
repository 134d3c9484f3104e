"""Replaces chosen nodes by their function bodies.

onnx.inliner picks by function, not by node, and leaves each `If` on an attribute in the graph,
where it would split TensorRT's fusions.
"""

from collections.abc import Collection, Iterable

import onnx
from onnx import NodeProto, numpy_helper

from .model import graphs, our_domains, our_functions, our_nodes, subgraphs


def _integer(constant: onnx.AttributeProto) -> int | None:
    """A Constant's value, if it is one known integer."""
    if constant.name == "value_int" and not constant.ref_attr_name:
        return int(constant.i)
    if constant.t.data_type == onnx.TensorProto.INT64 and not constant.t.dims:
        return int(numpy_helper.to_array(constant.t))
    return None


class _Expansion:
    """One node's body, with every name prefixed by the node's own."""

    def __init__(self, call: NodeProto, function: onnx.FunctionProto) -> None:
        self._prefix = f"{call.name}/"
        self._attrs = {attr.name: attr for attr in [*function.attribute_proto, *call.attribute]}
        self._names = dict(zip(function.input, call.input, strict=False))
        self._names |= zip(function.output, call.output, strict=False)
        self._integers: dict[str, int] = {}
        self.nodes: list[NodeProto] = []
        self._emit(function.node)

    def _rename(self, name: str) -> str:
        return name and self._names.get(name, self._prefix + name)

    def _rewrite(self, node: NodeProto) -> None:
        node.name = self._prefix + node.output[0]
        node.input[:] = map(self._rename, list(node.input))
        node.output[:] = map(self._rename, list(node.output))
        for attr in node.attribute:
            if attr.ref_attr_name in self._attrs:
                name = attr.name
                attr.CopyFrom(self._attrs[attr.ref_attr_name])
                attr.name = name
        for graph in subgraphs(node):
            for value in [*graph.input, *graph.output]:
                value.name = self._rename(value.name)
            for nested in graph.node:
                self._rewrite(nested)

    def _emit(self, nodes: Iterable[NodeProto]) -> None:
        for original in nodes:
            if original.op_type == "If" and self._rename(original.input[0]) in self._integers:
                self._emit_taken_branch(original)
                continue
            node = NodeProto()
            node.CopyFrom(original)
            self._rewrite(node)
            self.nodes.append(node)
            self._follow(node)

    def _follow(self, node: NodeProto) -> None:
        """Keeps the values of the integer constants, as far as an `If` may test them."""
        known = [self._integers.get(name) for name in node.input]
        value = _integer(node.attribute[0]) if node.op_type == "Constant" else None
        if node.op_type in ("CastLike", "Equal") and None not in known:
            value = known[0] if node.op_type == "CastLike" else known[0] == known[1]
        if value is not None:
            self._integers[node.output[0]] = value

    def _emit_taken_branch(self, node: NodeProto) -> None:
        taken = "then_branch" if self._integers[self._rename(node.input[0])] else "else_branch"
        branch = next(attr.g for attr in node.attribute if attr.name == taken)
        for inner, outer in zip(branch.output, node.output, strict=True):
            self._names[inner.name] = self._rename(outer)
        self._emit(branch.node)


def expand(call: NodeProto, function: onnx.FunctionProto) -> list[NodeProto]:
    """The nodes that do what this call does. Their names start with the call's own."""
    return _Expansion(call, function).nodes


def inline(model: onnx.ModelProto, names: Collection[str]) -> None:
    """Inlines our nodes with these names, in place, and drops the bodies that are left unused."""
    functions, domains = our_functions(model), our_domains(model)
    for graph in reversed(list(graphs(model.graph))):
        nodes: list[NodeProto] = []
        for node in graph.node:
            chosen = node.domain in domains and node.name in names
            nodes += expand(node, functions[node.op_type]) if chosen else [node]
        del graph.node[:]
        graph.node.extend(nodes)
    drop_bodies(model, set(functions) - {node.op_type for node in our_nodes(model)})


def drop_bodies(model: onnx.ModelProto, op_types: Collection[str]) -> None:
    domains = our_domains(model)
    for index, function in reversed(list(enumerate(model.functions))):
        if function.domain in domains and function.name in op_types:
            del model.functions[index]
