"""The nodes that stand for one foreign node.

An operator's `foreign` module has `CONVERTERS`, by the foreign node's type. Each is given a
`Replacement`, adds nodes to it, and gives the values of the old node's outputs.
"""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from .._errors import InputError
from .._native import DOMAIN, library
from .._onnx import bodies
from .._onnx.inline import expand
from .._onnx.scripts import standalone


class Replacement:
    """A value is its name in the graph."""

    def __init__(self, old: onnx.NodeProto) -> None:
        self.attrs = {attr.name: helper.get_attribute_value(attr) for attr in old.attribute}
        self.note = ""  # what the user should know of the change
        self._old, self._name = old, old.name or old.output[0]
        self._nodes: list[onnx.NodeProto] = []

    def refuse(self, reason: str) -> InputError:
        return InputError(f"cannot convert {self._name} ({self._old.op_type}): {reason}")

    def optional(self, index: int) -> str:
        """Empty if the old node lacks that input."""
        return "".join(self._old.input[index : index + 1])

    def required(self, *what: str) -> list[str]:
        for index, name in enumerate(what):
            if not self.optional(index):
                raise self.refuse(f"it lacks {name}")
        return self._old.input[: len(what)]

    def numbers(self, name: str, default: float, count: int) -> list[Any]:
        """An attribute as a list. Exporters wrote one number or several."""
        given = self.attrs.get(name, default)
        values = given if isinstance(given, list) else [given]
        if len(values) not in (1, count) or not all(
            isinstance(v, type(default) | int) for v in values
        ):
            raise self.refuse(f"its attribute {name} is {given!r}")
        return values * (count // len(values))

    def number(self, name: str, default: float) -> Any:
        return self.numbers(name, default, 1)[0]

    def _node(
        self, op_type: str, inputs: Sequence[str], outputs: int, **attrs: Any
    ) -> onnx.NodeProto:
        name = f"{self._old.output[0]}/converted/{len(self._nodes)}"
        results = [f"{name}/output_{index}" for index in range(outputs)]
        return helper.make_node(op_type, inputs, results, name, **attrs)

    def results(self, script: Any, *inputs: str, **attrs: Any) -> list[str]:
        """Adds the nodes of an onnxscript function."""
        function = standalone(script)
        call = self._node(function.name, inputs, len(function.output), **attrs)
        self._nodes += expand(call, function)
        return list(call.output)

    def result(self, script: Any, *inputs: str, **attrs: Any) -> str:
        return self.results(script, *inputs, **attrs)[0]

    def ours(self, name: str, *inputs: str, **attrs: Any) -> list[str]:
        """Adds one of our nodes, which takes the old node's name."""
        op = library().ops[name]
        settings = bodies.node_attributes(op, op.attr_values(attrs))
        node = self._node(op.node_types[0], inputs, len(op.outputs), domain=DOMAIN, **settings)
        node.name = self._name
        self._nodes.append(node)
        return list(node.output)

    def nodes(self, results: list[str]) -> list[onnx.NodeProto]:
        if len(self._old.output) > len(results):
            raise self.refuse(f"it has {len(self._old.output)} outputs, and not {len(results)}")
        names = {new: old for new, old in zip(results, self._old.output, strict=False) if old}
        for node in self._nodes:
            for values in (node.input, node.output):
                values[:] = [names.get(name, name) for name in values]
        return self._nodes
