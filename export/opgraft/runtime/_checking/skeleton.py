"""A model whose weights lie in a scratch folder, so that edited copies of it cost no memory."""

import ctypes
import functools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import onnx
from onnx import TensorProto, external_data_helper, helper, inliner, numpy_helper

from ..._onnx.model import SCOPES, graphs, module_of, our_domains, read_model, subgraphs, tensors

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_SMALL_TENSOR = 256  # elements; shape inference reads these, so they stay in the graph
_ALIGNMENT = 64
_READ_NO_VALUES = ("Shape", "Size")


@dataclass(frozen=True)
class Tensor:
    name: str
    op_type: str
    module: str
    sources: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name} (from {self.op_type} in {self.module or 'the model'})"


def element_types(graph: onnx.GraphProto) -> dict[str, int]:
    values = [*graph.input, *graph.value_info, *graph.output]
    found = {value.name: value.type.tensor_type.elem_type for value in values}
    found |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name: code for name, code in found.items() if code}


def _sources(node: onnx.NodeProto) -> tuple[str, ...]:
    """The tensors whose values the node reads, in its branches too."""
    if node.op_type in _READ_NO_VALUES:
        return ()
    inner = (name for graph in subgraphs(node) for each in graph.node for name in _sources(each))
    return tuple(filter(None, [*node.input, *inner]))


@contextmanager
def weights_file(folder: Path) -> Iterator[IO[bytes]]:
    with tempfile.NamedTemporaryFile(suffix=".data", dir=folder, delete=False) as file:
        yield file


def store(tensor: TensorProto, file: IO[bytes], parts: Iterable[bytes | memoryview]) -> None:
    """Appends the parts to the file, and leaves only their address in the tensor."""
    offset = file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT)
    file.writelines(parts)
    address = {"location": Path(file.name).name, "offset": offset, "length": file.tell() - offset}
    stored = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    stored.data_location = TensorProto.EXTERNAL
    for key, value in address.items():
        stored.external_data.add(key=key, value=str(value))
    tensor.CopyFrom(stored)


def _content(tensor: TensorProto, folder: Path) -> bytes:
    """External weights are read here, as ONNX and its runtime refuse a symbolic link."""
    if not external_data_helper.uses_external_data(tensor):
        return tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    info = external_data_helper.ExternalDataInfo(tensor)
    with (folder / info.location).open("rb") as file:
        file.seek(info.offset or 0)
        return file.read(info.length)


def _without_weights(path: Path, folder: Path) -> bytes:
    model = read_model(path)
    with weights_file(folder) as file:
        for tensor in tensors(model):
            if math.prod(tensor.dims) > _SMALL_TENSOR and tensor.data_type != TensorProto.STRING:
                store(tensor, file, [_content(tensor, path.parent)])
            elif external_data_helper.uses_external_data(tensor):
                tensor.raw_data = _content(tensor, path.parent)
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
    return model.SerializeToString()


def read_without_weights(path: Path, folder: Path) -> onnx.ModelProto:
    """The model, whose weights are then in a new file in `folder`."""
    # Protobuf frees a message's memory only with the whole of it, hence the second parse.
    model = onnx.load_model_from_string(_without_weights(path, folder))
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc would keep the freed weights, up to 64 MiB of them
    return model


def without_local_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """All but the bodies of our nodes are inlined."""
    ours = our_domains(model)
    others = [(f.domain, f.name) for f in model.functions if f.domain not in ours]
    return inliner.inline_selected_functions(model, others) if others else model


def _untyped(graph: onnx.GraphProto) -> list[str]:
    declared = {value.name for value in [*graph.value_info, *graph.output]}
    return [name for node in graph.node for name in node.output if name and name not in declared]


def _declare_types(model: onnx.ModelProto) -> None:
    if not any(map(_untyped, graphs(model.graph))):
        return
    inferred = onnx.shape_inference.infer_shapes(model)
    for graph, twin in zip(graphs(model.graph), graphs(inferred.graph), strict=True):
        types = element_types(twin)
        graph.value_info.extend(
            helper.make_tensor_value_info(name, types[name], None)
            for name in _untyped(graph)
            if name in types
        )


class Skeleton:
    def __init__(self, model: onnx.ModelProto, folder: Path, libraries: Sequence[Path]) -> None:
        """The model is never changed. Its weights are in `folder`, and it needs the `libraries`."""
        self.model, self.folder, self.libraries = model, folder, libraries

    def edited(self, model: onnx.ModelProto) -> "Skeleton":
        return Skeleton(model, self.folder, self.libraries)

    @classmethod
    def read(cls, path: Path, folder: Path, libraries: Sequence[Path] = ()) -> "Skeleton":
        model = without_local_functions(read_without_weights(path, folder))
        _declare_types(model)
        return cls(model, folder, libraries)

    def copy_model(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        return model

    def save(self) -> Path:
        with tempfile.NamedTemporaryFile(suffix=".onnx", dir=self.folder, delete=False) as file:
            file.write(self.model.SerializeToString())
        return Path(file.name)

    @functools.cached_property
    def types(self) -> dict[str, int]:
        return element_types(self.model.graph)

    @functools.cached_property
    def computed(self) -> dict[str, Tensor]:
        """The main graph's node outputs, in the order in which they are computed."""
        found = {}
        for node in self.model.graph.node:
            module = module_of(
                {entry.key: entry.value for entry in node.metadata_props}.get(SCOPES)
            )
            for name in filter(None, node.output):
                found[name] = Tensor(name, node.op_type, module, _sources(node))
        return found

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all whose values depend on theirs."""
        found = set(names)
        for tensor in self.computed.values():
            if not found.isdisjoint(tensor.sources):
                found.add(tensor.name)
        return found

    def exposing(self, names: Sequence[str]) -> tuple["Skeleton", dict[str, str]]:
        """A copy that has these tensors among its outputs, and the output for each."""
        model = self.copy_model()
        present = {value.name for value in model.graph.output}
        outputs = {name: name if name in present else f"{name}/exposed" for name in names}
        for name, output in outputs.items():
            if output != name:
                model.graph.node.append(helper.make_node("Identity", [name], [output]))
                model.graph.output.append(
                    helper.make_tensor_value_info(output, self.types[name], None)
                )
        return self.edited(model), outputs
