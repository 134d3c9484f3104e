"""From an ONNX model to a TensorRT network, and from that to an engine's bytes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from .._errors import InputError, OpgraftError
from .._onnx.model import our_nodes
from ._interrupts import deferred_interrupts
from ._tensorrt import Backend

_log = logging.getLogger("opgraft")


def _parse_failure(backend: Backend, parser: Any) -> str:
    causes = []
    for error in map(parser.get_error, range(min(parser.num_errors, 3))):
        op_type, cause = error.node_operator(), error.desc()
        if op_type and not parser.supports_operator(op_type):  # its own words may be just "false"
            cause = "it has no such operator, and no plugin that takes this node"
        causes.append(f"node {error.node_name()} ({op_type}): {cause}")
    return " ".join(("; ".join(causes) or backend.take_errors()).split())


def parse(backend: Backend, builder: Any, model: onnx.ModelProto, source: Path) -> tuple[Any, Any]:
    """Gives the network and its parser, which owns the weights and has to outlive the build."""
    trt = backend.trt
    with deferred_interrupts():
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = builder.create_network(flags)
        parser = trt.OnnxParser(network, backend.logger)
        parsed = parser.parse(model.SerializeToString(), str(source.resolve()))
    if not parsed:
        raise InputError(f"{backend.name} cannot parse {source}: {_parse_failure(backend, parser)}")
    layers = (network.get_layer(i) for i in range(network.num_layers))
    plugins = {layer.name for layer in layers if layer.type == trt.LayerType.PLUGIN_V3}
    if lost := [node.name for node in our_nodes(model) if node.name not in plugins]:
        raise OpgraftError(f"{backend.name} did not make plugins of {', '.join(lost)}")
    return network, parser


def _progress_monitor(trt: Any, interrupts: Sequence[BaseException]) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            if not parent or parent == "Building engine":
                _log.info("%s", phase)

        def step_complete(self, phase: str, step: int) -> bool:
            return not interrupts  # False cancels the build

        def phase_finish(self, phase: str) -> None:
            pass

    return Monitor()


def serialize(backend: Backend, builder: Any, network: Any, config: Any) -> Any:
    """The long step. Gives None if it fails, and the reason is then in the backend's errors."""
    _log.info("Building with %s", backend.name)
    with deferred_interrupts() as interrupts:
        config.progress_monitor = _progress_monitor(backend.trt, interrupts)
        return builder.build_serialized_network(network, config)
