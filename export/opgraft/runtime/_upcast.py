"""A float32 copy of a bfloat16 model, as ONNX Runtime's CPU provider has few bfloat16 kernels."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ._model import graphs, read_model


def _tensors(model: onnx.ModelProto) -> Iterable[TensorProto]:
    for graph in graphs(model.graph):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def _types(model: onnx.ModelProto) -> Iterable[onnx.TypeProto.Tensor]:
    for graph in graphs(model.graph):
        yield from (v.type.tensor_type for v in [*graph.input, *graph.output, *graph.value_info])


def has_bfloat16(model: onnx.ModelProto) -> bool:
    return any(t.data_type == TensorProto.BFLOAT16 for t in _tensors(model)) or any(
        t.elem_type == TensorProto.BFLOAT16 for t in _types(model)
    )


def write_upcast(source: Path, target: Path) -> None:
    """`target` must be beside `source`, whose other external weights it shares."""
    model = read_model(source)
    with target.with_suffix(".data").open("wb") as weights:
        for tensor in _tensors(model):
            if tensor.data_type != TensorProto.BFLOAT16:
                continue
            external = onnx.external_data_helper.uses_external_data(tensor)
            values = numpy_helper.to_array(tensor, str(source.parent)).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
            if values.nbytes > (0 if external else 1024):
                name = Path(weights.name).name
                onnx.external_data_helper.set_external_data(
                    tensor, name, weights.tell(), values.nbytes
                )
                weights.write(tensor.raw_data)
                tensor.ClearField("raw_data")
    for kind in _types(model):
        if kind.elem_type == TensorProto.BFLOAT16:
            kind.elem_type = TensorProto.FLOAT
    for graph in graphs(model.graph):
        for attr in (attr for node in graph.node for attr in node.attribute):
            if attr.name in ("to", "dtype") and attr.i == TensorProto.BFLOAT16:
                attr.i = TensorProto.FLOAT
    target.write_bytes(model.SerializeToString())
