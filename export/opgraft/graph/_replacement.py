"""The nodes that stand for one foreign node."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx.parser
from onnx import helper

from .._errors import InputError
from .._native import DOMAIN, library
from . import _bodies
from ._bodies._text import Text, Value


class Replacement:
    """Standard nodes are added through `op`, in opset 18 or later, and one of ours by `ours`."""

    def __init__(self, old: onnx.NodeProto) -> None:
        self.op = Text()
        self.attrs = {attr.name: helper.get_attribute_value(attr) for attr in old.attribute}
        self._old, self._name = old, old.name or old.output[0]
        self._settings: dict[str, Any] = {}

    def refuse(self, reason: str) -> InputError:
        return InputError(f"cannot convert {self._name} ({self._old.op_type}): {reason}")

    def optional(self, index: int) -> Value | None:
        return Value(self.op, f"old_{index}") if any(self._old.input[index : index + 1]) else None

    def required(self, *what: str) -> list[Value]:
        for index, name in enumerate(what):
            if self.optional(index) is None:
                raise self.refuse(f"it lacks {name}")
        return [Value(self.op, f"old_{index}") for index in range(len(what))]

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

    def ours(self, name: str, inputs: Sequence[Value], *attrs: Any) -> list[Value]:
        op = library().ops[name]
        self._settings = _bodies.node_attributes(op, attrs)
        return self.op.node(op.onnx_type or "", inputs, {}, len(op.outputs))

    def nodes(self, results: list[Value]) -> list[onnx.NodeProto]:
        if len(self._old.output) > len(results):
            raise self.refuse(f"it has {len(self._old.output)} outputs, and not {len(results)}")
        names = {f"old_{index}": name for index, name in enumerate(self._old.input)}
        names |= {new.name: old for new, old in zip(results, self._old.output, strict=False) if old}
        nodes = list(onnx.parser.parse_graph(f"new () => () {{{self.op}}}").node)
        for node in nodes:
            for values in (node.input, node.output):
                values[:] = [
                    names.get(name, f"{self._old.output[0]}/converted/{name}") for name in values
                ]
            if node.op_type in library().onnx_ops:
                node.domain, node.name = DOMAIN, self._name
                node.attribute.extend(
                    helper.make_attribute(*each) for each in self._settings.items()
                )
        return nodes
