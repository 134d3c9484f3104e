"""What TensorRT-RTX cannot build, and which GPUs its engines are for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from .._errors import InputError, OpgraftError
from .._onnx.model import graphs, subgraphs
from . import _cuda

_USE_TENSORRT = "build with TensorRT"
# By op type: the way out.
_LACKING = {
    "NonZero": f"give the model's results a fixed size, as ops.nms_padded does, or {_USE_TENSORRT}",
    "NonMaxSuppression": f"export with ops.nms_padded, or {_USE_TENSORRT}",
    "DeformConv": f"export with opgraft.to_onnx, or {_USE_TENSORRT}",
    "RoiAlign": f"export with opgraft.to_onnx, or {_USE_TENSORRT}",
}
# By op type: an attribute, the only value that it may have, and the way out.
_RESTRICTED = {
    "ScatterElements": ("reduction", b"none", _USE_TENSORRT),
    "ScatterND": ("reduction", b"none", "run the file in ONNX Runtime"),
    "Resize": ("antialias", 0, "resize with antialias=False, or before the model"),
}
_NAMED_AT_MOST = 3
_DECOMPOSABLE = "TRT_decomposable"
_TURING = "7.5"  # the one generation that an engine leaves out unless asked


def _lack(node: onnx.NodeProto) -> tuple[str, str] | None:
    """What of this node cannot be built, and the way out."""
    if node.op_type in _LACKING:
        return node.op_type, _LACKING[node.op_type]
    if node.op_type == "Attention" and len(set(node.input[:2])) == 1:  # the builder crashes
        return "Attention whose query is its key", "export at an opset below 23"
    if node.op_type in _RESTRICTED:
        name, allowed, way_out = _RESTRICTED[node.op_type]
        for attr in node.attribute:
            # In a function, an attribute may be the caller's. The parser judges those.
            given = attr.name == name and not attr.ref_attr_name
            if given and onnx.helper.get_attribute_value(attr) != allowed:
                return f"{node.op_type} with {name}", way_out
    return None


def _nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Those of the graph, and of every function that it reaches."""
    uncalled = {(function.domain, function.name): function for function in model.functions}
    nodes = [node for graph in graphs(model.graph) for node in graph.node]
    for caller in nodes:  # which grows
        if function := uncalled.pop((caller.domain, caller.op_type), None):
            nested = [g for node in function.node for top in subgraphs(node) for g in graphs(top)]
            nodes += [*function.node, *(node for graph in nested for node in graph.node)]
    return nodes


def refuse_what_it_lacks(model: onnx.ModelProto) -> None:
    """Names every kind at once, so that the user need not find them one build at a time."""
    found: dict[tuple[str, str], list[str]] = {}
    for node in _nodes(model):
        if lack := _lack(node):
            found.setdefault(lack, []).append(node.name or node.output[0])
    sentences = []
    for (what, way_out), names in found.items():
        listed = ", ".join(names[:_NAMED_AT_MOST])
        if len(names) > _NAMED_AT_MOST:
            listed += f" and {len(names) - _NAMED_AT_MOST} more"
        sentences.append(f"TensorRT-RTX cannot build node {listed} ({what}); {way_out}")
    if sentences:
        raise InputError(". ".join(sentences))


def allow_unfused_attention(model: onnx.ModelProto) -> None:
    """Without this, an Attention node that fits none of the fused kernels fails the build."""
    for node in _nodes(model):
        if node.op_type == "Attention" and all(a.name != _DECOMPOSABLE for a in node.attribute):
            node.attribute.append(onnx.helper.make_attribute(_DECOMPOSABLE, 1))


def part_softmax_from_its_guard(model: onnx.ModelProto) -> None:
    """torch zeroes the NaNs of a masked attention with a Where. With a Cast after that, the builder
    starts to fuse the attention, and fails. A Relu, which changes no probability, keeps it off.
    """
    nodes = model.graph.node
    softmaxes = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    tested = {node.output[0]: node.input[0] for node in nodes if node.op_type == "IsNaN"}
    cast = {node.input[0] for node in nodes if node.op_type == "Cast"}
    for index, node in reversed(list(enumerate(nodes))):
        if node.op_type == "Where" and node.output[0] in cast:
            condition, _, kept = node.input
            if kept in softmaxes and tested.get(condition) == kept:
                node.input[2] = parted = f"{node.output[0]}/probabilities"
                nodes.insert(index, onnx.helper.make_node("Relu", [kept], [parted], parted))


def local_capability() -> str | None:
    """The compute capability of the GPU that a runner would take, such as "8.6"."""
    if _cuda.why_no_gpu():
        return None
    has_context = int(_cuda.call("cuCtxGetCurrent"))
    device = _cuda.call("cuCtxGetDevice") if has_context else _cuda.call("cuDeviceGet", 0)
    names = _cuda._driver().CUdevice_attribute
    major = names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    minor = names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
    return ".".join(str(_cuda.call("cuDeviceGetAttribute", a, device)) for a in (major, minor))


@dataclass(frozen=True)
class Targets:
    """The GPUs to build for. With no members, TensorRT-RTX takes Ampere and later."""

    members: Sequence[Any] = ()  # of its ComputeCapability
    note: str = ""
    why_not_local: str = ""

    def apply(self, config: Any) -> None:
        if self.members:
            config.num_compute_capabilities = len(self.members)
        for index, member in enumerate(self.members):
            if not config.set_compute_capability(member, index):
                raise OpgraftError(f"TensorRT-RTX refused the compute capability {member.name}")


def choose_targets(trt: Any, asked: Sequence[str]) -> Targets:
    """Those asked for, or else a choice that covers the local GPU."""
    known = {
        f"{name[2:-1]}.{name[-1]}": member
        for name, member in trt.ComputeCapability.__members__.items()
        if name.startswith("SM")
    }
    local = local_capability()
    if asked:
        chosen = list(dict.fromkeys(map(str, asked)))
        if unknown := [each for each in chosen if each not in known]:
            raise InputError(
                f"expected each compute capability to be one of {', '.join(known)}, "
                f"got {unknown[0]!r}"
            )
        why_not_local = ""
        if local and local not in chosen:
            why_not_local = f"it is not for this GPU, whose compute capability is {local}"
        note = f"the engine is for compute capability {', '.join(chosen)}"
        return Targets([known[each] for each in chosen], note, why_not_local)
    others = "name others with compute_capabilities or --compute-capability"
    if local is None or (local in known and local != _TURING):
        return Targets(note=f"the engine is for RTX GPUs from Ampere on, not Turing; {others}")
    member = known.get(local, trt.ComputeCapability.CURRENT)
    return Targets([member], f"the engine is for this GPU's compute capability, {local}; {others}")
