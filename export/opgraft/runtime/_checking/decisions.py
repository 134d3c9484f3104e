"""The nodes whose result jumps when an input moves a little, and a way to set their inputs."""

import functools
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import TensorProto, helper

from ..._onnx.model import our_domains, subgraphs
from ..._registry import built_in_parts, find
from .skeleton import FLOATS, Skeleton

STEPS = ("Floor", "Ceil", "Round", "Sign")
CASTS = ("Cast", "CastLike")
# These give integers or booleans that do not depend on the size of a value.
_INDIFFERENT = ("Shape", "Size", "IsNaN", "IsInf", "Dropout", "EyeLike", "Multinomial", "Bernoulli")
_LEAST_OPSET = 11  # for Slice with inputs, and GatherElements
_FLAT, _ZERO = "steering/flat", "steering/zero"


@dataclass(frozen=True)
class Decision:
    node: onnx.NodeProto
    inputs: dict[int, str]
    """The tensors that it is made from, by their position among the node's inputs."""
    result: str
    selects: bool
    """Whether the result is indices, as of an argmax, a sort or NMS."""
    hidden: bool = False
    """Whether it is made inside a node that gives only reals, so that its result cannot be seen."""

    def attribute(self, name: str, default: int) -> int:
        return next((attr.i for attr in self.node.attribute if attr.name == name), default)

    def own(self, position: int) -> str:
        """The steerable copy's output that has this input, as the model computes it."""
        return f"{self.result}/{position}/own"

    def fed(self, position: int) -> str:
        """The steerable copy's flat input that takes its place, if it has the same size."""
        return f"{self.result}/{position}/fed"

    @property
    def unsteered(self) -> str:
        """The steerable copy's output that has the result for the model's own inputs."""
        return f"{self.result}/unsteered"

    @property
    def steered(self) -> str:
        return f"{self.result}/steered"


@functools.cache
def jumping_inputs() -> dict[str, str]:
    """For each operator that hides a decision, the name of the input that it is made from."""
    return {op: name for part in built_in_parts("jumps") for op, name in part.JUMPS.items()}


def _hidden_in(node: onnx.NodeProto, skeleton: Skeleton) -> Decision | None:
    """An input that no node computes is the same on both sides, and needs no following."""
    op = find(node.domain, node.op_type)
    wanted = op and jumping_inputs().get(op.name)
    for position, name in enumerate(node.input):
        if op and op.input(position).name == wanted and name in skeleton.computed:
            known = name in skeleton.types
            return Decision(node, {position: name}, node.output[0], False, True) if known else None
    return None


def decisions_in(skeleton: Skeleton) -> list[Decision]:
    """The main graph's nodes that make integers or booleans of reals, that round, or that jump."""
    types, domains, found = skeleton.types, ("", *our_domains(skeleton.model)), []
    for node in skeleton.model.graph.node:
        if node.domain not in domains or node.op_type in _INDIFFERENT or subgraphs(node):
            continue
        if not all(name in types for name in node.output if name):
            continue
        if hidden := _hidden_in(node, skeleton):
            found.append(hidden)
            continue
        inputs = {i: name for i, name in enumerate(node.input) if types.get(name) in FLOATS}
        if node.op_type == "TopK" and node.input[0] in types:
            inputs, results = {0: node.input[0]}, node.output[1:]  # integers have ties too
        else:
            results = [name for name in node.output if name and types[name] not in FLOATS]
            results = node.output[:] if node.op_type in STEPS else results
        if inputs and results:
            selects = types[results[0]] == TensorProto.INT64 and node.op_type not in CASTS
            found.append(Decision(node, inputs, results[0], selects))
    return found


class _Steerable:
    def __init__(self, skeleton: Skeleton, opset: int) -> None:
        self.model, self._types = skeleton.copy_model(), skeleton.types
        self._graph = self.model.graph
        self._keep_zeros: dict[str, Any] = {"allowzero": 1} if opset >= 14 else {}
        del self._graph.node[:]
        for name, value in ((_FLAT, -1), (_ZERO, 0)):
            self._graph.initializer.append(
                helper.make_tensor(name, TensorProto.INT64, [1], [value])
            )

    def _emit(self, op_type: str, *inputs: str, name: str = "", **attrs: Any) -> str:
        name = name or f"steering/{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, inputs, [name], **attrs))
        return name

    def _show(self, name: str, element_type: int) -> None:
        self._graph.output.append(helper.make_tensor_value_info(name, element_type, None))

    def _own_or_fed(self, own: str, fed: str) -> str:
        emit = self._emit
        flat = emit("Reshape", own, _FLAT)
        needed, given = emit("Shape", flat), emit("Shape", fed)
        start = emit("Where", emit("Equal", needed, given), _ZERO, given)
        chosen = emit("Slice", emit("Concat", fed, flat, axis=0), start, emit("Add", start, needed))
        return emit("Reshape", chosen, emit("Shape", own), **self._keep_zeros)

    def _repeat(self, decision: Decision, inputs: dict[int, str], suffix: str) -> None:
        node = self._graph.node.add()
        node.CopyFrom(decision.node)
        node.name = f"{decision.result}/{suffix}"
        node.input[:] = [inputs.get(i, name) for i, name in enumerate(decision.node.input)]
        node.output[:] = [name and f"{name}/{suffix}" for name in decision.node.output]

    def _add_once(self, decision: Decision, inputs: dict[int, str]) -> None:
        """With no result to compare, the node runs on the chosen inputs alone."""
        node = onnx.NodeProto()
        node.CopyFrom(decision.node)
        for position, name in inputs.items():
            node.input[position] = self._emit("Cast", name, to=self._types[node.input[position]])
        self._graph.node.append(node)

    def add(self, decision: Decision) -> None:
        """The decision is made in float32 or wider, so that fed values lose nothing."""
        node, types = decision.node, self._types
        fits = all(types[name] in FLOATS for name in decision.inputs.values()) and all(
            types[name] != TensorProto.DOUBLE for name in decision.inputs.values()
        )
        wide = TensorProto.FLOAT if fits else TensorProto.DOUBLE
        own, chosen = {}, {}
        for position, name in decision.inputs.items():
            own[position] = self._emit("Cast", name, name=decision.own(position), to=wide)
            self._show(own[position], wide)
            fed = decision.fed(position)
            self._graph.input.append(helper.make_tensor_value_info(fed, wide, [None]))
            chosen[position] = self._own_or_fed(own[position], fed)
        if decision.hidden:
            self._add_once(decision, chosen)
            return
        self._repeat(decision, own, "unsteered")
        self._repeat(decision, chosen, "steered")
        for name in (decision.unsteered, decision.steered):
            self._show(name, wide if node.op_type in STEPS else types[decision.result])
        for name in filter(None, node.output):
            if node.op_type == "TopK" and name != decision.result:  # the values stay its own
                axis = decision.attribute("axis", -1)
                self._emit("GatherElements", node.input[0], decision.steered, name=name, axis=axis)
            else:
                self._emit("Cast", f"{name}/steered", name=name, to=types[name])


def steerable(skeleton: Skeleton, decisions: list[Decision]) -> Skeleton | None:
    """A copy in which each decision can be fed other inputs. An old opset has none."""
    opset = max(o.version for o in skeleton.model.opset_import if o.domain in ("", "ai.onnx"))
    if opset < _LEAST_OPSET:
        return None
    copy = _Steerable(skeleton, opset)
    by_output = {decision.node.output[0]: decision for decision in decisions}
    for node in skeleton.model.graph.node:
        if node.output[0] in by_output:
            copy.add(by_output[node.output[0]])
        else:
            copy.model.graph.node.append(node)
    return skeleton.edited(copy.model)
