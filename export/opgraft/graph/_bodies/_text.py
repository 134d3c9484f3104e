"""Writes a body's text from Python expressions, for bodies that are mostly arithmetic."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

FLOAT, INT32, INT64 = 1, 6, 7
LARGEST = 3.4028234e38  # in float32


def _binary(op_type: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.op(op_type, *[self, other][:: -1 if swapped else 1])


@dataclass(frozen=True)
class Value:
    """A tensor. A Python float beside it is a float32 constant, and an int or a list is int64."""

    op: "Text"
    name: str

    __add__ = __radd__ = _binary("Add")
    __mul__ = __rmul__ = _binary("Mul")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __truediv__ = _binary("Div")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__ = _binary("And")

    def __neg__(self) -> "Value":
        return self.op("Neg", self)

    def __abs__(self) -> "Value":
        return self.op("Abs", self)

    def to(self, dtype: int) -> "Value":
        return self.op("Cast", self, to=dtype)

    def pick(self, index: int, axis: int = 0) -> "Value":
        return self.op("Gather", self, index, axis=axis)

    def size(self, axis: int) -> "Value":
        return self.op("Shape", self).pick(axis)

    def reshape(self, *sizes: "Value | int") -> "Value":
        return self.op("Reshape", self, self.op.shape(*sizes), allowzero=1)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op("Unsqueeze", self, list(axes))

    def range(self) -> "Value":
        return self.op("Range", 0, self, 1)


class Text:
    """`text("Conv", x, w, group="@groups")` adds a node, and `str(text)` is the body."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self._numbers = numbers or itertools.count()
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def __call__(self, op_type: str, *inputs: Any, **attrs: Any) -> Value:
        return self.node(op_type, inputs, attrs, 1)[0]

    def node(self, op_type: str, inputs: Any, attrs: dict[str, Any], outputs: int) -> list[Value]:
        """An attribute that refers to the function's is given as, say, "ints = @strides"."""
        names = ", ".join(self._value(each).name for each in inputs)
        settings = ", ".join(
            f"{key}: {value}" if re.match(r"\w+ = @", str(value)) else f"{key} = {value}"
            for key, value in attrs.items()
        )
        results = [self.fresh(op_type.lower()) for _ in range(outputs)]
        left = ", ".join(result.name for result in results)
        self._lines.append(f"{left} = {op_type} {settings and f'<{settings}>'} ({names})")
        return results

    def _value(self, given: Any) -> Value:
        if isinstance(given, Value):
            return given
        if isinstance(given, list):
            # As a tensor: ONNX Runtime 1.24 cannot infer a Pad's shape from `value_ints`.
            return self("Constant", value=f"int64[{len(given)}] {{{', '.join(map(str, given))}}}")
        return self("Constant", **{f"value_{type(given).__name__}": given})

    def fresh(self, stem: str) -> Value:
        return Value(self, f"{stem}_{next(self._numbers)}")

    def inputs(self, names: str) -> list[Value]:
        return [Value(self, name) for name in names.split()]

    def output(self, name: str, value: Value) -> None:
        self._lines.append(f"{name} = Identity ({value.name})")

    def attr(self, name: str, kind: str = "int") -> Value:
        return self("Constant", **{f"value_{kind}": f"{kind} = @{name}"})

    def shape(self, *sizes: Value | int) -> Value:
        parts = [size.unsqueeze(0) if isinstance(size, Value) else [size] for size in sizes]
        return self("Concat", *parts, axis=0)

    def graph(self, types: list[str], make: Callable[..., list[Value]]) -> str:
        """A subgraph, as an attribute. `make` gets its inputs, and may read outer values."""
        outer, self._lines = self._lines, []
        inputs = [self.fresh("input") for _ in types]
        outputs = ", ".join(self("Identity", value).name for value in make(*inputs))
        declared = ", ".join(f"{t} {value.name}" for t, value in zip(types, inputs, strict=True))
        text = f"{self.fresh('graph').name} ({declared}) => ({outputs}) {{\n{self}\n}}"
        self._lines = outer
        return text

    def transposed_unless(self, attr: str, number: int, value: Value, perm: list[int]) -> Value:
        return self(
            "If",
            self("Equal", self.attr(attr), number),
            then_branch=self.graph([], lambda: [value]),
            else_branch=self.graph([], lambda: [self("Transpose", value, perm=perm)]),
        )
