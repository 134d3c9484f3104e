"""A float32 copy of a 16-bit model: a reference for it, and a way to run bfloat16 on the CPU."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, numpy_helper

from ._model import graphs, read_model, tensors

_NARROW = (TensorProto.BFLOAT16, TensorProto.FLOAT16)
_SMALL_TENSOR = 1024  # shape inference reads these, so they stay in the graph


def _types(model: onnx.ModelProto) -> Iterable[onnx.TypeProto.Tensor]:
    for graph in graphs(model.graph):
        yield from (v.type.tensor_type for v in [*graph.input, *graph.output, *graph.value_info])


def narrowest(model: onnx.ModelProto) -> str:
    """The name of the least precise floating type in the model."""
    found = {t.data_type for t in tensors(model)} | {t.elem_type for t in _types(model)}
    names = (onnx.helper.tensor_dtype_to_np_dtype(code).name for code in _NARROW if code in found)
    return next(names, "float32")


def write_upcast(source: Path, target: Path) -> Path:
    model = read_model(source)
    with target.with_suffix(".data").open("wb") as weights:
        for tensor in tensors(model):
            narrow = tensor.data_type in _NARROW
            if not narrow and not external_data_helper.uses_external_data(tensor):
                continue
            values = numpy_helper.to_array(tensor, str(source.parent))
            values = values.astype(np.float32) if narrow else values
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
            if values.nbytes > _SMALL_TENSOR:
                name = Path(weights.name).name
                external_data_helper.set_external_data(tensor, name, weights.tell(), values.nbytes)
                weights.write(tensor.raw_data)
                tensor.ClearField("raw_data")
    for kind in _types(model):
        if kind.elem_type in _NARROW:
            kind.elem_type = TensorProto.FLOAT
    for graph in graphs(model.graph):
        for attr in (attr for node in graph.node for attr in node.attribute):
            if attr.name in ("to", "dtype") and attr.i in _NARROW:
                attr.i = TensorProto.FLOAT
    target.write_bytes(model.SerializeToString())
    return target
