"""A check's inputs, its model and its reference, and the judgement of a result."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from .._errors import UnavailableError
from .._libraries import PACKAGE
from .._native import DTYPE_CODES, Op
from .._onnx.compare import difference
from .._onnx.inline import inline
from .._onnx.single_node import input_names, single_node_model
from .._registry import library_of, part
from ._results import TOLERANCES, Check, Result

Arrays = list[NDArray[Any]]


def numpy_dtype(name: str) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(DTYPE_CODES[name])


def title_of(op: Op) -> str:
    """What a `Check` calls it."""
    return f"{op.library.package}.{op.name}".removeprefix(f"{PACKAGE}.")


@dataclasses.dataclass(frozen=True)
class Call:
    """One operator with its inputs, and its attributes in the descriptor's order."""

    op: Op
    inputs: Arrays
    attrs: list[Any]
    output_dtypes: list[str]

    @staticmethod
    def of(check: Check) -> "Call":
        """It raises `UnavailableError` for an extension that cannot give an example."""
        package, _, name = check.operator.rpartition(".")
        op = library_of(package or PACKAGE).ops[name]
        if (example := getattr(part(op, "example"), name, None)) is None:
            raise UnavailableError(f"{op.folder}/example.py has no function {name}")
        given, attrs = example(np.random.RandomState(0))
        arrays = [*given[:-1], *given[-1]] if op.inputs[-1].is_list else given
        # The first signature has float32 parameters and int32 indices, and the last the others.
        signatures = [each for each in op.signatures if each[op.data] == check.dtype]
        signature = signatures[-1 if check.dtype == "bfloat16" else 0]
        inputs = [
            np.ascontiguousarray(array, numpy_dtype(signature[op.described_at(position)]))
            for position, array in enumerate(arrays)
        ]
        values = op.attr_values(attrs)
        plan = op.plan([(array.dtype.name, array.shape) for array in inputs], values)
        return Call(op, inputs, values, plan.output_dtypes)

    def in_float32(self) -> "Call":
        """The same values, already rounded to the check's dtype."""
        inputs = [a if a.dtype.kind == "i" else a.astype(np.float32) for a in self.inputs]
        dtypes = [name if name.startswith("int") else "float32" for name in self.output_dtypes]
        return Call(self.op, inputs, self.attrs, dtypes)

    def feeds(self) -> dict[str, NDArray[Any]]:
        names = (f"{self.op.name}_{name}" for name in input_names(self.op, len(self.inputs)))
        return dict(zip(names, self.inputs, strict=True))

    def output_names(self) -> list[str]:
        return [f"{self.op.name}_{arg.name}" for arg in self.op.outputs]

    def model(self, with_body: bool = True) -> onnx.ModelProto:
        """Its values are named after the operator, so that several can share a graph."""
        tensors = [(array.dtype.name, array.shape) for array in self.inputs]
        model = single_node_model(self.op, tensors, self.attrs, with_body=with_body)
        graph, (node,) = model.graph, model.graph.node
        node.input[:], node.output[:] = self.feeds(), self.output_names()
        values = [*graph.input, *graph.output]
        for value, name in zip(values, [*node.input, *node.output], strict=True):
            value.name = name
        return model


def side_by_side(calls: Sequence[Call]) -> onnx.ModelProto:
    """One model with a node for each call: different operators of one package, in one dtype."""
    joined, *others = (call.model() for call in calls)
    for model in others:
        joined.graph.node.extend(model.graph.node)
        joined.graph.input.extend(model.graph.input)
        joined.graph.output.extend(model.graph.output)
        joined.functions.extend(model.functions)
    return joined


def body_results(call: Call) -> Arrays:
    """The float32 body in numpy, which shares no code with our kernels or with any runtime."""
    call = call.in_float32()
    model = call.model()
    inline(model, {call.op.name})
    with np.errstate(all="ignore"):  # bodies divide by zero in branches that they then drop
        return list(ReferenceEvaluator(model).run(None, call.feeds()))  # type: ignore[arg-type, unused-ignore]


def judge(check: Check, call: Call, got: Arrays, want: Arrays) -> Result:
    tolerance, worst, faults = TOLERANCES[check.dtype], 0.0, []
    for index, (dtype, array, reference) in enumerate(
        zip(call.output_dtypes, got, want, strict=True)
    ):
        arg = call.op.outputs[min(index, len(call.op.outputs) - 1)]
        error, reason = difference(array, reference)
        if array.dtype.name != dtype:
            error, reason = math.inf, f"is {array.dtype.name} instead of {dtype}"
        if error > tolerance:
            reason = reason or f"is off by {error:.1e}, past the tolerance of {tolerance:g}"
            faults.append(f"{arg.name} {reason}")
        worst = max(worst, error)
    status = "wrong" if faults else "passed"
    measured = worst if math.isfinite(worst) else None  # JSON has no infinity
    return Result(check.operator, check.dtype, status, measured, tolerance, "; ".join(faults))
