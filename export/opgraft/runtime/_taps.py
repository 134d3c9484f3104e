"""Looking at the tensors inside a model."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ._model import read_model
from ._onnx_runner import OnnxRunner
from ._runner import Runner

_FLOAT16_LIMIT = 65520.0  # the least value that rounds to infinity


@dataclass(frozen=True)
class Tensor:
    name: str
    element_type: int
    op_type: str
    module: str

    def __str__(self) -> str:
        return f"{self.name} (from {self.op_type} in {self.module or 'the model'})"


def module_of(scopes: str | None) -> str:
    """From a node's metadata, in which torch lists the enclosing modules and then the node."""
    try:
        return str(ast.literal_eval(scopes or "")[-2])
    except (SyntaxError, ValueError, TypeError, LookupError):
        return ""


SCOPES = "pkg.torch.onnx.name_scopes"


def computed(model: onnx.ModelProto) -> list[Tensor]:
    """The main graph's node outputs of known type, in the order in which they are computed."""
    graph = (
        model.graph if model.graph.value_info else onnx.shape_inference.infer_shapes(model).graph
    )
    types = {v.name: v.type.tensor_type.elem_type for v in [*graph.value_info, *graph.output]}
    return [
        Tensor(
            name,
            types[name],
            node.op_type,
            module_of({entry.key: entry.value for entry in node.metadata_props}.get(SCOPES)),
        )
        for node in graph.node
        for name in node.output
        if types.get(name)
    ]


def expose(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    """Makes these tensors outputs too, in place."""
    types = {tensor.name: tensor.element_type for tensor in computed(model)}
    present = {value.name for value in model.graph.output}
    extra = (name for name in names if name not in present)
    model.graph.output.extend(
        helper.make_tensor_value_info(name, types[name], None) for name in extra
    )
    return model


def run_as(runner: Runner, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Runs on inputs converted to the runner's own dtypes, as for an upcast copy."""
    return runner.run(
        {i.name: np.asarray(feeds[i.name]).astype(i.dtype, copy=False) for i in runner.inputs}
    )


class OverflowProbe:
    """Runs a float16 model's upcast copy with float16's range.

    The CPU provider computes most float16 nodes in float32 and drops the casts between them, so it
    hides overflows that a GPU would have.
    """

    def __init__(self, original: onnx.ModelProto, upcast: Path) -> None:
        self._watched = [t for t in computed(original) if t.element_type == TensorProto.FLOAT16]
        model, watched = read_model(upcast), {tensor.name for tensor in self._watched}
        graph, nodes = model.graph, []
        self._outputs = [value.name for value in graph.output]
        for name, number in (("probe/limit", _FLOAT16_LIMIT), ("probe/zero", 0.0)):
            graph.initializer.append(helper.make_tensor(name, TensorProto.FLOAT, [], [number]))
        for node in graph.node:
            nodes.append(node)
            for index, name in enumerate(node.output):
                if name in watched:
                    node.output[index] = f"{name}/raw"
                    nodes += self._limited(name)
                    graph.output.append(
                        helper.make_tensor_value_info(f"{name}/peak", TensorProto.FLOAT, [])
                    )
        del graph.node[:]
        graph.node.extend(nodes)
        self._runner = OnnxRunner(model, kernels="none", folder=upcast.parent)

    @staticmethod
    def _limited(name: str) -> list[onnx.NodeProto]:
        """Too large a value is divided by 0. The peak leaves out infinities that were meant."""
        steps: list[tuple[str, list[str], str, dict[str, Any]]] = [
            ("Abs", ["/raw"], "/size", {}),
            ("Less", ["/size", "probe/limit"], "/fits", {}),
            ("Cast", ["/fits"], "/divisor", {"to": TensorProto.FLOAT}),
            ("Div", ["/raw", "/divisor"], "", {}),
            ("IsInf", ["/size"], "/infinite", {}),
            ("Where", ["/infinite", "probe/zero", "/size"], "/finite", {}),
            ("ReduceMax", ["/finite"], "/peak", {"keepdims": 0}),
        ]
        return [
            helper.make_node(
                op, [name + i if i[0] == "/" else i for i in inputs], [name + output], **attrs
            )
            for op, inputs, output, attrs in steps
        ]

    def run(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], Tensor | None, str]:
        """The outputs, and the first tensor that overflowed with a phrase that says by how much."""
        results = run_as(self._runner, feeds)
        outputs = {name: results[name] for name in self._outputs}
        for tensor in self._watched:
            if (peak := float(results[f"{tensor.name}/peak"])) >= _FLOAT16_LIMIT:
                return outputs, tensor, f"reaches {peak:.3g}, which overflows float16"
        return outputs, None, ""
