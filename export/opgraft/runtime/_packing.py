"""Arranges constant weights once as the CUDA kernels read them, which spares every call that work.

It is done to the model in memory, as it is loaded or built. No file holds packed weights.
"""

from collections import Counter
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from .._errors import UnavailableError
from .._onnx.model import graphs, our_domains
from ._placement import descriptor

_MOST_BYTES = 1 << 30  # that a model in memory may gain from external files; its limit is 2 GB


def pack_weights(model: onnx.ModelProto, folder: Path | None) -> bool:
    """For a model in which every node of ours is to run as a CUDA kernel. Says if it changed."""
    every = list(graphs(model.graph))
    uses = Counter(name for graph in every for node in graph.node for name in node.input)
    uses.update(value.name for graph in every for value in (*graph.input, *graph.output))
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    domains, packed = our_domains(model), 0
    for node in model.graph.node:
        if node.domain not in domains:
            continue
        try:
            op = descriptor(model, node)
        except UnavailableError:
            continue
        for arg, name in zip(op.inputs, node.input, strict=False):
            alone = arg.packs and name in constants and uses[name] == 1
            if (
                alone
                and op.has_cuda_kernel
                and len(constants[name].dims) == 4
                and packed < _MOST_BYTES
            ):
                weight = numpy_helper.to_array(constants[name], str(folder or ""))
                moved = weight.transpose(0, 2, 3, 1).reshape(weight.shape)
                constants[name].CopyFrom(numpy_helper.from_array(moved, name))
                node.attribute.append(helper.make_attribute("packed", 1))
                packed += weight.nbytes
    return packed > 0
