"""Builds engines with TensorRT or TensorRT-RTX."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx

from .._errors import InputError, OpgraftError, UnavailableError, require_choice
from .._files import PathLike, publish, require_distinct, require_file, staging, write_atomically
from . import _cuda, _tensorrt
from ._inline import drop_bodies, inline
from ._model import graphs, interface, our_nodes, read_model
from ._placement import Placement, bodies, place
from ._runner import TensorInfo, check_names, check_shape, spell

BACKENDS = ("auto", *_tensorrt.EXTRAS)
_MAX_DIMENSION = 2**31 - 1
_NOT_ON_RTX = {
    "NonZero": "give the model's results a fixed size, as ops.nms_padded does",
    "NonMaxSuppression": "export with ops.nms_padded",
    "DeformConv": "export with opgraft.to_onnx",
}

Profile = Mapping[str, Sequence[Sequence[int]]]

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class BuildReport:
    path: Path
    backend: str
    version: str
    nodes: list[Placement]
    size: int
    seconds: float
    notes: list[str]

    def __str__(self) -> str:
        lines = [
            f"{self.path}: {self.size / 1e6:.1f} MB, built by {self.backend} {self.version} "
            f"in {self.seconds:.1f} s"
        ]
        lines += [f"  {node}" for node in self.nodes]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])


def _choose_backend(name: str) -> _tensorrt.Backend:
    require_choice("backend", name, BACKENDS)
    if name == "auto":
        full, rtx = (find_spec(package) for package in _tensorrt.EXTRAS)
        if not full and not rtx:
            raise UnavailableError(
                "there is no engine builder; install opgraft with its [tensorrt] or [rtx] extra"
            )
        name = "tensorrt" if full and not (rtx and _cuda.why_no_gpu()) else "tensorrt_rtx"
    backend = _tensorrt.backend(name)
    if name == "tensorrt" and (reason := _cuda.why_no_gpu()):
        raise UnavailableError(f"TensorRT builds on the GPU that will run the engine, and {reason}")
    return backend


def _checked_profile(inputs: Sequence[TensorInfo], shapes: Profile) -> Profile:
    """The (min, opt, max) of each dynamic input."""
    check_names("input", list(shapes), inputs)
    profile = {}
    for info in inputs:
        dynamic = info.shape is None or any(isinstance(d, str) for d in info.shape)
        if info.name not in shapes:
            if dynamic:
                raise InputError(f"input {info} is dynamic; give its min, opt and max shapes")
            continue
        try:
            low, usual, high = (tuple(map(int, shape)) for shape in shapes[info.name])
        except (TypeError, ValueError) as error:
            raise InputError(
                f"expected the shapes of {info.name} as (min, opt, max), got {shapes[info.name]!r}"
            ) from error
        for shape in (low, usual, high):
            check_shape(info, shape)
        if not all(
            0 <= a <= b <= c <= _MAX_DIMENSION for a, b, c in zip(low, usual, high, strict=False)
        ):
            raise InputError(
                f"expected 0 <= min <= opt <= max < 2^31 for {info.name}, "
                f"got {spell(low)}, {spell(usual)} and {spell(high)}"
            )
        if dynamic:
            profile[info.name] = (low, usual, high)
    return profile


def _prepare(model: onnx.ModelProto, nodes: list[Placement], tf32: bool) -> None:
    """Leaves the parser no choice: versions disagree on whether a plugin beats a body."""
    inline(model, bodies(nodes))
    drop_bodies(model, {node.op_type for node in nodes})
    for node in our_nodes(model):
        node.attribute.append(onnx.helper.make_attribute("tf32", int(tf32)))


def _refuse_what_rtx_lacks(model: onnx.ModelProto) -> None:
    for node in (node for graph in graphs(model.graph) for node in graph.node):
        if node.op_type in _NOT_ON_RTX:
            raise InputError(
                f"TensorRT-RTX cannot build node {node.name or node.output[0]} ({node.op_type}); "
                f"{_NOT_ON_RTX[node.op_type]}, or build with TensorRT"
            )


def _progress_monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            if not parent or parent == "Building engine":
                _log.info("%s", phase)

        def step_complete(self, phase: str, step: int) -> bool:
            return True

        def phase_finish(self, phase: str) -> None:
            pass

    return Monitor()


def _parse(backend: _tensorrt.Backend, builder: Any, model: onnx.ModelProto, source: Path) -> Any:
    """Gives the network and its parser, which owns the weights and has to outlive the build."""
    trt = backend.trt
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(flags)
    parser = trt.OnnxParser(network, backend.logger)
    if not parser.parse(model.SerializeToString(), str(source.resolve())):
        errors = [parser.get_error(i) for i in range(parser.num_errors)]
        causes = [f"node {e.node_name()} ({e.node_operator()}): {e.desc()}" for e in errors[:3]]
        cause = " ".join(("; ".join(causes) or backend.take_errors()).split())
        raise InputError(f"{backend.name} cannot parse {source}: {cause}")
    layers = (network.get_layer(i) for i in range(network.num_layers))
    plugins = {layer.name for layer in layers if layer.type == trt.LayerType.PLUGIN_V3}
    if lost := [node.name for node in our_nodes(model) if node.name not in plugins]:
        raise OpgraftError(f"{backend.name} did not make plugins of {', '.join(lost)}")
    return network, parser


def _attach_timing_cache(backend: _tensorrt.Backend, config: Any, path: Path) -> Any:
    cache = config.create_timing_cache(path.read_bytes() if path.is_file() else b"")
    if cache is None or not config.set_timing_cache(cache, False):
        raise InputError(
            f"{path} is not a timing cache for this GPU and version ({backend.take_errors()}); "
            "delete it or name another file"
        )
    return cache


def build_engine(
    onnx_path: PathLike,
    path: PathLike,
    *,
    shapes: Profile | None = None,
    backend: str = "auto",
    kernels: str = "auto",
    timing_cache: PathLike | None = None,
    tf32: bool = True,
) -> BuildReport:
    """Builds an engine from an ONNX file, in the file's own precision.

    `shapes` maps each dynamic input to its (min, opt, max) shapes. `backend` is "tensorrt", which
    can use our plugins, "tensorrt_rtx", which uses the bodies and needs no GPU to build, or "auto".
    TensorRT reads `timing_cache` if it exists, and writes it. `tf32=False` asks for true fp32
    products.
    """
    started = time.perf_counter()
    source, target = require_file(onnx_path), Path(path)
    for output in filter(None, (target, timing_cache)):
        require_distinct(source, Path(output))
    model = read_model(source)
    profile = _checked_profile(interface(model)[0], shapes or {})
    chosen = _choose_backend(backend)
    nodes = place(model, kernels, chosen.name)
    _prepare(model, nodes, tf32)
    if chosen.name == "tensorrt_rtx":
        _refuse_what_rtx_lacks(model)
    if our_nodes(model):
        chosen.load_plugins()
    notes = []
    if timing_cache and chosen.name == "tensorrt_rtx":
        timing_cache = None
        notes.append("the timing cache was left alone, as TensorRT-RTX times no kernels")

    with staging(target) as folder:
        trt = chosen.trt
        _log.info("Parsing %s", source)
        chosen.take_errors()
        builder = trt.Builder(chosen.logger)
        network, _parser = _parse(chosen, builder, model, source)
        config = builder.create_builder_config()
        if not tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if profile:
            bounds = builder.create_optimization_profile()
            for name, three in profile.items():
                bounds.set_shape(name, *three)
            config.add_optimization_profile(bounds)
        cache = timing_cache and _attach_timing_cache(chosen, config, Path(timing_cache))
        config.progress_monitor = _monitor = _progress_monitor(trt)

        _log.info("Building with %s", chosen.name)
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise OpgraftError(f"{chosen.name} could not build {source}: {chosen.take_errors()}")
        (folder / target.name).write_bytes(memoryview(engine))
        publish(folder / target.name, target)
    if timing_cache and cache:
        write_atomically(Path(timing_cache), memoryview(cache.serialize()))
    seconds = time.perf_counter() - started
    size = target.stat().st_size
    return BuildReport(target, chosen.name, trt.__version__, nodes, size, seconds, notes)
