"""Loads and writes a model, with its weights in a second file when they are too large for one."""

import hashlib
from pathlib import Path

import onnx
import onnx_ir as ir

# Protobuf stops at 2 GiB, and the graph needs room too.
INLINE_LIMIT = 1_900_000_000
_SMALL_TENSOR = 1024  # shape inference reads these, so they stay in the graph
_ALIGNMENT = 4096  # lets runtimes map a weight instead of reading it


def load(model: onnx.ModelProto, folder: Path) -> ir.Model:
    """Its external weights stay in the folder until it is saved."""
    loaded = ir.serde.deserialize_model(model)
    for node in loaded.graph.all_nodes():
        for attr in (a for a in node.attributes.values() if isinstance(a.value, ir.ExternalTensor)):
            attr.value.base_dir = folder
            node.attributes[attr.name] = ir.AttrTensor(attr.name, _in_memory(attr.value))
    ir.external_data.set_base_dir(loaded.graph, folder)
    return loaded


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.external_data.convert_tensors_from_external([tensor])[0]


def save(model: ir.Model, path: Path, external: bool = False) -> Path | None:
    """Gives the weights file, if there is one. `external` asks for one at any size.

    Its name comes from its content, so publishing it never disturbs an earlier export.
    """
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    tensors = [(value, value.const_value) for value in values if value.const_value is not None]
    weights = None
    external = external or sum(tensor.nbytes for _, tensor in tensors) > INLINE_LIMIT
    for value, tensor in tensors:
        if isinstance(tensor, ir.ExternalTensor) and (
            tensor.nbytes <= _SMALL_TENSOR or not external
        ):
            value.const_value = _in_memory(tensor)
    if external and any(tensor.nbytes > _SMALL_TENSOR for _, tensor in tensors):
        large = [(value, tensor) for value, tensor in tensors if tensor.nbytes > _SMALL_TENSOR]
        digest, offsets = hashlib.sha256(), []
        unnamed = path.with_name(f"{path.name}.weights")
        with unnamed.open("wb") as file:
            for _, tensor in large:
                offsets.append(file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT))
                content = tensor.tobytes()
                digest.update(len(content).to_bytes(8, "little"))
                digest.update(content)
                file.write(content)
                if isinstance(tensor, ir.ExternalTensor):
                    tensor.release()
        weights = unnamed.rename(path.with_name(f"{path.stem}.{digest.hexdigest()[:16]}.data"))
        for (value, tensor), offset in zip(large, offsets, strict=True):
            value.const_value = ir.ExternalTensor(
                weights.name,
                offset,
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=value.name or "",
                base_dir=path.parent,
            )
    ir.save(model, path, format="protobuf")
    return weights
