"""The nodes whose result jumps when an input moves a little, and a way to override their inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from .._core.registry import find
from .._onnx.editing import Cursor, add_constant, remove, successor_of
from .._onnx.model import name_of, names_of, opset_of, our_domains, subgraphs
from .._onnx.skeleton import FLOATS, Skeleton

STEPS = ("Floor", "Ceil", "Round", "Sign")
CASTS = ("Cast", "CastLike")
COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# These give integers or booleans that do not depend on the size of a value.
_INDIFFERENT = {"Shape", "Size", "IsNaN", "IsInf", "Dropout", "EyeLike", "Multinomial", "Bernoulli"}
# Their steps are within an INT8 file's tolerance, and exposing them would stop the integer kernels.
_INDIFFERENT |= {"QuantizeLinear", "DynamicQuantizeLinear"}
_LEAST_OPSET = 11  # for Slice with inputs, and GatherElements


@dataclass(frozen=True)
class Decision:
    """A node whose result can jump when an input moves a little, such as NMS or a top-k."""

    node: ir.Node
    inputs: dict[int, str]
    """The tensors that it is made from, by their position among the node's inputs."""
    result: str
    selects: bool
    """Whether the result is indices, as of an argmax, a sort or NMS."""
    kind: str
    """The node's type, or the name of our operator."""
    rounds: bool = True
    """Whether its inputs are reals."""
    hidden: bool = False
    """Whether it is made inside a node that gives only reals, so that its result cannot be seen."""

    def attribute(self, name: str, default: int) -> int:
        return self.node.attributes.get_int(name, default)

    def computed_input(self, position: int) -> str:
        """The overridable copy's output that has this input, as the model computes it."""
        return f"{self.result}/{position}/computed"

    def override(self, position: int) -> str:
        """The overridable copy's flat input that takes its place, if it has the same size."""
        return f"{self.result}/{position}/override"

    @property
    def plain_result(self) -> str:
        """The overridable copy's output that has the result for the computed inputs."""
        return f"{self.result}/plain"

    @property
    def overridden_result(self) -> str:
        return f"{self.result}/overridden"


def _hidden_in(node: ir.Node, skeleton: Skeleton) -> Decision | None:
    """An input that no node computes is the same on both sides, and needs no following."""
    op = find(node.domain, node.op_type)
    for position, name in enumerate(names_of(node.inputs)):
        if op and op.input(position).jumps and name in skeleton.computed and name in skeleton.types:
            result = name_of(node.outputs[0])
            return Decision(node, {position: name}, result, False, op.name, hidden=True)
    return None


def _as_given(skeleton: Skeleton) -> set[str]:
    """The inputs, and what is only picked from them. Every runtime has the same bits in these."""
    found = set(names_of(skeleton.model.graph.inputs))
    for node in skeleton.model.graph:
        reals = [n for n in names_of(node.inputs) if skeleton.types.get(n) in FLOATS]
        computed = [name for name in reals if name in skeleton.computed]
        if node.op_type in ("Where", "Slice") and reals and found.issuperset(computed):
            found.update(names_of(node.outputs))
    return found


def decisions_in(skeleton: Skeleton) -> list[Decision]:
    """The main graph's nodes that make integers or booleans of reals, that round, or that jump."""
    types, domains, found = skeleton.types, ("", *our_domains(skeleton.model)), []
    exact = _as_given(skeleton)
    for node in skeleton.model.graph:
        if node.domain not in domains or node.op_type in _INDIFFERENT or subgraphs(node):
            continue
        read, made = names_of(node.inputs), names_of(node.outputs)
        if not all(name in types for name in made if name):
            continue
        if hidden := _hidden_in(node, skeleton):
            found.append(hidden)
            continue
        inputs = {i: name for i, name in enumerate(read) if types.get(name) in FLOATS}
        if node.op_type == "TopK" and read[0] in types:
            inputs, results = {0: read[0]}, made[1:]  # integers have ties too
        else:
            results = [name for name in made if name and types[name] not in FLOATS]
            results = made if node.op_type in STEPS else results
        if inputs and results:
            selects = types[results[0]] == ir.DataType.INT64 and node.op_type not in CASTS
            op, rounds = find(node.domain, node.op_type), types[read[min(inputs)]] in FLOATS
            kind = op.name if op else node.op_type
            computed = {
                name for name in inputs.values() if name in skeleton.computed or name in exact
            }
            if not selects and computed and computed <= exact:
                continue
            found.append(Decision(node, inputs, results[0], selects, kind, rounds))
    return found


class _Overriding:
    """Edits a copy of a model, so that the inputs of its decisions can be overridden."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.model, self._types = skeleton.model.clone(), skeleton.types
        self._graph = graph = self.model.graph
        self._nodes = {name_of(value): node for node in graph for value in node.outputs}
        self._keep_zeros: dict[str, Any] = {"allowzero": 1} if opset_of(self.model) >= 14 else {}
        self._flat = add_constant(graph, "overriding/flat", np.array([-1], np.int64))
        self._zero = add_constant(graph, "overriding/zero", np.array([0], np.int64))

    def _chosen(self, node: ir.Node, computed: ir.Value, override: ir.Value) -> ir.Value:
        def emit(op_type: str, *inputs: ir.Value, **attrs: Any) -> ir.Value:
            return Cursor(node)(op_type, *inputs, gives=f"overriding/{len(self._graph)}", **attrs)

        flat = emit("Reshape", computed, self._flat)
        needed, given = emit("Shape", flat), emit("Shape", override)
        start = emit("Where", emit("Equal", needed, given), self._zero, given)
        both = emit("Concat", override, flat, axis=0)
        chosen = emit("Slice", both, start, emit("Add", start, needed))
        return emit("Reshape", chosen, emit("Shape", computed), **self._keep_zeros)

    def _repeat(self, node: ir.Node, inputs: dict[int, ir.Value], suffix: str) -> list[ir.Value]:
        given = [inputs.get(i, value) for i, value in enumerate(node.inputs)]
        outputs = [ir.Value(name=name and f"{name}/{suffix}") for name in names_of(node.outputs)]
        name = f"{node.outputs[0].name}/{suffix}"
        node.prepend(
            ir.Node(node.domain, node.op_type, given, node.attributes, outputs=outputs, name=name)
        )
        return outputs

    def add(self, decision: Decision) -> None:
        """The decision is made in float32 or wider, so that an override loses nothing."""
        node, types = self._nodes[decision.result], self._types
        emit, narrow = Cursor(node), set(FLOATS) - {ir.DataType.DOUBLE}
        fits = all(types[name] in narrow for name in decision.inputs.values())
        wide = ir.DataType.FLOAT if fits else ir.DataType.DOUBLE
        computed, chosen = {}, {}
        for position in decision.inputs:
            computed[position] = ir.val(decision.computed_input(position), wide)
            emit("Cast", node.inputs[position], gives=computed[position], to=int(wide))
            self._graph.outputs.append(computed[position])
            self._graph.inputs.append(override := ir.val(decision.override(position), wide, [None]))
            chosen[position] = self._chosen(node, computed[position], override)
        if decision.hidden:  # with no result to compare, it runs on the chosen inputs alone
            for position, name in decision.inputs.items():
                label, dtype = f"{decision.result}/{position}/chosen", int(types[name])
                node.replace_input_with(
                    position, emit("Cast", chosen[position], gives=label, to=dtype)
                )
            return
        plain, results = (
            self._repeat(node, computed, "plain"),
            self._repeat(node, chosen, "overridden"),
        )
        index = names_of(node.outputs).index(decision.result)
        for value in (plain[index], results[index]):
            value.type = ir.TensorType(wide if node.op_type in STEPS else types[decision.result])
            self._graph.outputs.append(value)
        for output, result in zip(node.outputs, results, strict=True):
            if not (name := name_of(output)):
                continue
            new = successor_of(output, "replaced")
            if node.op_type == "TopK" and name != decision.result:  # the values stay the computed
                axis = decision.attribute("axis", -1)
                emit("GatherElements", node.inputs[0], results[index], gives=new, axis=axis)
            else:
                emit("Cast", result, gives=new, to=int(types[name]))
        remove(node)


def overridable(skeleton: Skeleton, decisions: list[Decision]) -> Skeleton | None:
    """A copy in which each decision can be given other inputs. An old opset has none."""
    if opset_of(skeleton.model) < _LEAST_OPSET:
        return None
    copy = _Overriding(skeleton)
    for decision in decisions:
        copy.add(decision)
    return skeleton.edited(copy.model)
