"""Reading and walking ONNX files. External weights stay on disk."""

import ast
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from .._errors import InputError
from .._libraries import PACKAGE
from .._native import DOMAIN
from .._registry import RUNTIME_DOMAINS
from .tensors import TensorInfo

# Metadata: a JSON list with the shape that each input had in the export's example.
EXAMPLE_SHAPES = "ai.opgraft.example_shapes"
# Metadata: a JSON list with pairs of a module, and the report's line for a rewrite of it.
REWRITES = "ai.opgraft.rewrites"
# Metadata: a JSON object with the package of each domain that an extension gave the file.
EXTENSIONS = "ai.opgraft.extensions"
# A node's metadata, in which torch lists the enclosing modules and then the node.
SCOPES = "pkg.torch.onnx.name_scopes"


def module_of(scopes: str | None) -> str:
    try:
        return str(ast.literal_eval(scopes or "")[-2])
    except (SyntaxError, ValueError, TypeError, LookupError):
        return ""


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def rewrites_in(model: onnx.ModelProto) -> list[tuple[str, str]]:
    recorded = [entry.value for entry in model.metadata_props if entry.key == REWRITES]
    try:
        return [(str(module), str(line)) for module, line in json.loads(recorded[0])]
    except (IndexError, TypeError, ValueError):  # absent, or edited since
        return []


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attr.g for attr in node.attribute if attr.HasField("g")]


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all that are nested in it."""
    yield graph
    for node in graph.node:
        for nested in subgraphs(node):
            yield from graphs(nested)


def _nodes_in(scopes: Iterable[onnx.GraphProto | onnx.FunctionProto]) -> Iterator[onnx.NodeProto]:
    for node in (node for scope in scopes for node in scope.node):
        yield node
        yield from _nodes_in(subgraphs(node))


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those in subgraphs and in functions too."""
    return _nodes_in([model.graph, *model.functions])


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every weight and constant, but for those in the bodies of our nodes."""
    ours = our_domains(model)
    yield from model.graph.initializer
    for node in _nodes_in([model.graph, *(f for f in model.functions if f.domain not in ours)]):
        for attr in node.attribute:
            yield from [attr.t] if attr.HasField("t") else attr.g.initializer


def extensions_in(model: onnx.ModelProto) -> dict[str, str]:
    """The package of each domain, as the file states it. Nothing is ever imported by that name."""
    recorded = [entry.value for entry in model.metadata_props if entry.key == EXTENSIONS]
    try:
        named = json.loads(recorded[0]).items()
        return {domain: package for domain, package in named if domain and package.isidentifier()}
    except (IndexError, AttributeError, ValueError):  # absent, or edited since
        return {}


def our_domains(model: onnx.ModelProto) -> dict[str, str]:
    """Those whose nodes have both kernels and a body, with the package of each."""
    return extensions_in(model) | {DOMAIN: PACKAGE}


def our_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    domains = our_domains(model)
    return [node for graph in graphs(model.graph) for node in graph.node if node.domain in domains]


def our_functions(model: onnx.ModelProto) -> dict[str, onnx.FunctionProto]:
    """By node type, which no two domains of a file share."""
    domains = our_domains(model)
    return {function.name: function for function in model.functions if function.domain in domains}


def is_foreign(domain: str, op_type: str, functions: Collection[tuple[str, str]]) -> bool:
    """Whether a stock runtime lacks the operator, and the file has no function for it."""
    stock = onnx.defs.has(op_type) if domain in ("", "ai.onnx") else domain in RUNTIME_DOMAINS
    return not stock and (domain, op_type) not in functions


def foreign_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    local = {(function.domain, function.name) for function in model.functions}
    return [node for node in all_nodes(model) if is_foreign(node.domain, node.op_type, local)]


def count_by_type(nodes: Iterable[Any]) -> str:
    counts = Counter(f"{node.domain}::{node.op_type}".removeprefix("::") for node in nodes)
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))


def _check_external_weights(model: onnx.ModelProto, path: Path) -> None:
    for tensor in filter(external_data_helper.uses_external_data, tensors(model)):
        info = external_data_helper.ExternalDataInfo(tensor)
        file = path.parent / info.location
        if Path(info.location).is_absolute() or ".." in Path(info.location).parts:
            raise InputError(f"{path} keeps its weights outside its own folder, in {info.location}")
        if not file.is_file():
            raise InputError(f"{path} keeps its weights in {file}, which is missing")
        if file.stat().st_size < (info.offset or 0) + (info.length or 0):
            raise InputError(f"{file} is truncated: it ends before the weight {tensor.name}")


def read_model(path: Path) -> onnx.ModelProto:
    damaged = f"{path} is truncated or is not an ONNX file"
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"{damaged}: it does not parse") from error
    # A file cut between two fields still parses. The opsets and functions come last.
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{damaged}: it has no {'opsets' if model.graph.output else 'graph'}")
    if missing := {node.op_type for node in our_nodes(model)} - set(our_functions(model)):
        raise InputError(f"{path} is truncated: it has no body for {', '.join(sorted(missing))}")
    _check_external_weights(model, path)
    return model


def _describe(value: onnx.ValueInfoProto) -> TensorInfo:
    if not value.type.HasField("tensor_type"):
        raise InputError(
            f"expected the model's inputs and outputs to be tensors; {value.name} is not"
        )
    tensor = value.type.tensor_type
    dims = (
        d.dim_value if d.HasField("dim_value") else d.dim_param or "?" for d in tensor.shape.dim
    )
    return TensorInfo(
        value.name,
        onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type),
        tuple("?" if d == -1 else d for d in dims) if tensor.HasField("shape") else None,
    )


def interface(model: onnx.ModelProto) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """The inputs that must be fed, and the outputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [_describe(value) for value in model.graph.input if value.name not in weights]
    return inputs, [_describe(value) for value in model.graph.output]
