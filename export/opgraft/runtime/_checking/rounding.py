"""Float32 copies of a 16-bit model: an exact one, and one that rounds as a GPU does.

ONNX Runtime's CPU provider lacks bfloat16 operators. It computes most float16 nodes in float32 and
drops the casts between them, which hides both rounding and overflow.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from ..._onnx.compare import TOLERANCES
from ..._onnx.model import graphs, tensors
from ..._onnx.quantized import int8_tolerance, metadata_with_error
from .skeleton import Skeleton, element_types, store, weights_file

_NARROW = (TensorProto.BFLOAT16, TensorProto.FLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_FLOAT16_LIMIT = 65520.0  # the least value that rounds to infinity
_CHUNK_BYTES = 1 << 20
_ZERO = "rounding/zero"


def _declared(model: onnx.ModelProto) -> Iterator[onnx.TypeProto.Tensor]:
    for graph in graphs(model.graph):
        for value in [*graph.input, *graph.output, *graph.value_info]:
            yield value.type.tensor_type
            yield value.type.sequence_type.elem_type.tensor_type


def narrowest(model: onnx.ModelProto) -> str:
    """The name of the least precise floating type in the model."""
    found = {t.data_type for t in tensors(model)} | {t.elem_type for t in _declared(model)}
    names = (helper.tensor_dtype_to_np_dtype(code).name for code in _NARROW if code in found)
    return next(names, "float32")


def tolerance_for(model: onnx.ModelProto) -> float:
    """How far two right runs of the model may differ."""
    return max(TOLERANCES[narrowest(model)], int8_tolerance(metadata_with_error(model)))


def _as_float32(path: Path, offset: int, length: int, dtype: Any) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        for start in range(0, length, _CHUNK_BYTES):
            chunk = file.read(min(_CHUNK_BYTES, length - start))
            yield np.frombuffer(chunk, dtype).astype(np.float32).tobytes()


def widened(skeleton: Skeleton) -> Skeleton:
    if narrowest(skeleton.model) == "float32":
        return skeleton
    model = skeleton.copy_model()
    with weights_file(skeleton.folder) as file:
        for tensor in (tensor for tensor in tensors(model) if tensor.data_type in _NARROW):
            if external_data_helper.uses_external_data(tensor):
                info = external_data_helper.ExternalDataInfo(tensor)
                dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                source = skeleton.folder / info.location
                store(tensor, file, _as_float32(source, info.offset or 0, info.length or 0, dtype))
                tensor.data_type = TensorProto.FLOAT
            else:
                values = numpy_helper.to_array(tensor).astype(np.float32)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for kind in _declared(model):
        if kind.elem_type in _NARROW:
            kind.elem_type = TensorProto.FLOAT
    for graph in graphs(model.graph):
        for attr in (attr for node in graph.node for attr in node.attribute):
            if attr.name in _TYPE_ATTRIBUTES and attr.i in _NARROW:
                attr.i = TensorProto.FLOAT
    return skeleton.edited(model)


def _peak(name: str) -> list[onnx.NodeProto]:
    """The largest size before rounding. It leaves out infinities that were meant."""
    return [
        helper.make_node("Abs", [f"{name}/exact"], [f"{name}/size"]),
        helper.make_node("IsInf", [f"{name}/size"], [f"{name}/infinite"]),
        helper.make_node("Where", [f"{name}/infinite", _ZERO, f"{name}/size"], [f"{name}/finite"]),
        helper.make_node("ReduceMax", [f"{name}/finite"], [f"{name}/peak"], keepdims=0),
    ]


def _round_results(graph: onnx.GraphProto, types: Mapping[str, int], with_peaks: bool) -> None:
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(list(node.output)):
            if types.get(name) not in _NARROW:
                continue
            node.output[index] = exact = f"{name}/exact"
            graph.value_info.append(helper.make_tensor_value_info(exact, TensorProto.FLOAT, None))
            nodes.append(helper.make_node("Cast", [exact], [f"{name}/narrow"], to=types[name]))
            nodes.append(helper.make_node("Cast", [f"{name}/narrow"], [name], to=TensorProto.FLOAT))
            if with_peaks and types[name] == TensorProto.FLOAT16:
                nodes += _peak(name)
                graph.output.append(
                    helper.make_tensor_value_info(f"{name}/peak", TensorProto.FLOAT, [])
                )
    del graph.node[:]
    graph.node.extend(nodes)


def rounded(original: Skeleton, wide: Skeleton) -> Skeleton:
    """`wide`, with every result that is 16-bit in `original` rounded to that type.

    It has more outputs, which `first_overflow` reads.
    """
    model = wide.copy_model()
    model.graph.initializer.append(helper.make_tensor(_ZERO, TensorProto.FLOAT, [], [0]))
    pairs = list(zip(graphs(model.graph), graphs(original.model.graph), strict=True))
    for graph, source in reversed(pairs):  # rebuilding a graph copies those inside it
        _round_results(graph, element_types(source), with_peaks=graph is pairs[0][0])
    return wide.edited(model)


def first_overflow(original: Skeleton, results: Mapping[str, Any]) -> tuple[str, str] | None:
    """A tensor's name, and a phrase that says by how much."""
    for name in original.computed:
        if (peak := float(results.get(f"{name}/peak", 0))) >= _FLOAT16_LIMIT:
            return name, f"reaches {peak:.3g}, which overflows float16"
    return None
