"""Which of our nodes run as kernels, and which as their bodies."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import onnx

from .._errors import UnavailableError, require_choice
from .._libraries import onnxruntime_library, tensorrt_library
from .._native import DOMAIN, DOMAIN_VERSION, library
from ._model import graphs, our_nodes

KERNELS = ("auto", "all", "none")
_CONVOLUTIONS = ("Conv", "ConvTranspose")


@dataclass(frozen=True)
class Placement:
    """How one node runs: as a "kernel", a "plugin", its "body", or a kernel on the "cpu"."""

    name: str
    op_type: str
    runs_as: str
    reason: str = ""

    def __str__(self) -> str:
        return (
            f"{self.name} ({self.op_type}): {self.runs_as}{self.reason and f', as {self.reason}'}"
        )


def _name_nodes(nodes: list[onnx.NodeProto]) -> None:
    uses = Counter(node.name for node in nodes)
    for index, node in enumerate(nodes):
        if not node.name or uses[node.name] > 1:
            node.name = f"{node.name or node.op_type}#{index}"


def _why_missing(find_library: Callable[[], str]) -> str:
    try:
        find_library()
    except UnavailableError as error:
        return str(error)
    return ""


def place(model: onnx.ModelProto, kernels: str, target: str) -> list[Placement]:
    """Decides for "cpu" or "cuda" in ONNX Runtime, for "tensorrt", or for "tensorrt_rtx".

    Gives unnamed nodes a name, so that the result identifies them.
    """
    require_choice("kernels", kernels, KERNELS)
    nodes = our_nodes(model)
    _name_nodes(nodes)
    engine = target.startswith("tensorrt")
    version = max((o.version for o in model.opset_import if o.domain == DOMAIN), default=0)
    if target == "tensorrt_rtx":
        missing = "TensorRT-RTX runs no plugins"
    elif version > DOMAIN_VERSION:
        missing = f"the file has version {version} of {DOMAIN}; upgrade opgraft"
    else:
        missing = _why_missing(tensorrt_library if engine else onnxruntime_library)
    off_device = target == "cuda" and not library().cuda
    convolved = {
        node.output[0]
        for graph in graphs(model.graph)
        for node in graph.node
        if node.op_type in _CONVOLUTIONS
    }

    def decide(node: onnx.NodeProto) -> tuple[str, str]:
        if kernels == "none":
            return "body", "asked"
        op = library().onnx_ops.get(node.op_type)
        if missing or op is None:
            why = missing or "this version has no such kernel; upgrade opgraft"
            if kernels == "all":
                raise UnavailableError(
                    f'kernels="all" needs a kernel for {node.op_type}, but {why}'
                )
            return "body", why
        if off_device:
            return "cpu" if kernels == "all" else "body", "this build has no CUDA kernels"
        if kernels == "auto" and op.fusable and (engine or node.input[0] in convolved):
            return "body", "the runtime fuses it with its neighbours"
        return "plugin" if engine else "kernel", ""

    return [Placement(node.name, node.op_type, *decide(node)) for node in nodes]


def bodies(placements: list[Placement]) -> set[str]:
    return {placement.name for placement in placements if placement.runs_as == "body"}
