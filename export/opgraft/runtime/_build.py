"""Builds engines with TensorRT or TensorRT-RTX."""

import functools
import itertools
import logging
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx

from .._errors import InputError, OpgraftError, UnavailableError, VerificationError, require_choice
from .._files import (
    PathLike,
    external_files,
    publish,
    require_distinct,
    require_file,
    staging,
    write_atomically,
)
from .._libraries import Libraries, checked_libraries, for_tensorrt
from .._onnx.bodies import use_bodies_for_rtx
from .._onnx.compare import mention_flips
from .._onnx.inline import drop_bodies, inline
from .._onnx.model import interface, our_nodes, read_model, tensors
from .._onnx.quantized import metadata_with_error
from . import _cuda, _network, _rtx, _tensorrt
from ._engine_check import EngineCheck, Outcome
from ._engine_metadata import network_name
from ._packing import pack_weights
from ._placement import Placement, bodies, packages_of, place
from ._profile import Profile, Ranges, add_profile, choose_profile
from ._runner import check_names
from ._samples import example_shapes

BACKENDS = ("auto", *_tensorrt.EXTRAS)
_VERIFY_LATER = "`opgraft verify ENGINE --reference FILE --input ...` checks it on your own inputs"

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class BuildReport:
    """What `build_engine` did."""

    path: Path
    """The engine."""
    backend: str
    """Which builder made it: "tensorrt" or "tensorrt_rtx"."""
    version: str
    """That builder's version."""
    nodes: list[Placement]
    """How each of our nodes was built."""
    size: int
    """The engine's size in bytes."""
    seconds: float
    """How long the build took."""
    notes: list[str]
    """What could not be done or checked, and other things to know."""
    error: float | None = None
    """The engine's relative L2 error against the ONNX file, if it was run and has one."""
    tolerance: float | None = None
    """The error allowed, if the engine was checked."""
    mismatch: str | None = None
    """How the engine failed its check, if it did."""
    flipped: int = 0
    """How many results of decisions differed in the check, by no more than rounding explains."""

    def __str__(self) -> str:
        lines = [
            f"{self.path}: {self.size / 1e6:.1f} MB, built by {self.backend} {self.version} "
            f"in {self.seconds:.1f} s"
        ]
        lines += [f"  {node}" for node in self.nodes]
        if self.mismatch:
            lines.append(f"  warning: {self.mismatch}")
        elif self.error is not None:
            lines.append(
                f"  checked against the ONNX file: error {self.error:.1e}, "
                f"within {self.tolerance:g}{mention_flips(self.flipped)}"
            )
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])


def _choose_backend(name: str, for_named_gpus: bool, plugins: Sequence[Path]) -> _tensorrt.Backend:
    require_choice("backend", name, BACKENDS)
    if for_named_gpus and name == "tensorrt":
        raise InputError(
            "TensorRT builds for the local GPU only; leave out the compute capabilities, or build "
            "with TensorRT-RTX"
        )
    if plugins and (for_named_gpus or name == "tensorrt_rtx"):
        raise InputError(f"TensorRT-RTX runs no plugins, so it cannot use {plugins[0]}")
    if plugins or for_named_gpus:
        name = "tensorrt" if plugins else "tensorrt_rtx"
    elif name == "auto":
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


def _prepare(model: onnx.ModelProto, nodes: list[Placement], tf32: bool, folder: Path) -> None:
    """Leaves the parser no choice: versions disagree on whether a plugin beats a body."""
    inline(model, bodies(nodes))
    drop_bodies(model, {node.op_type for node in nodes})
    for node in our_nodes(model):
        node.attribute.append(onnx.helper.make_attribute("tf32", int(tf32)))
    pack_weights(model, folder)


def _attach_timing_cache(backend: _tensorrt.Backend, config: Any, path: Path) -> Any:
    cache = config.create_timing_cache(path.read_bytes() if path.is_file() else b"")
    if cache is None or not config.set_timing_cache(cache, False):
        raise InputError(
            f"{path} is not a timing cache for this GPU and version ({backend.take_errors()}); "
            "delete it or name another file"
        )
    return cache


def _why_it_cannot_run(backend: _tensorrt.Backend, targets: _rtx.Targets) -> str:
    return _cuda.why_no_gpu() or backend.why_driver_is_too_old() or targets.why_not_local


def _prepare_check(
    source: Path,
    profile: Profile,
    tf32: bool,
    folder: Path,
    libraries: Sequence[Path],
    required: bool,
) -> tuple[EngineCheck | None, list[str]]:
    """Gives the check, if one can be made, and notes on what it leaves out."""
    try:
        check = EngineCheck(source, profile, tf32, Path(tempfile.mkdtemp(dir=folder)), libraries)
    except (OpgraftError, MemoryError) as error:
        if required:
            kind = UnavailableError if isinstance(error, UnavailableError) else VerificationError
            raise kind(
                f"cannot verify the engine: {error}. Build it unverified; {_VERIFY_LATER}"
            ) from error
        return None, [f"the engine was not checked: {error}"]
    return check, check.notes


def build_engine(
    onnx_path: PathLike,
    path: PathLike,
    *,
    shapes: Ranges | None = None,
    backend: str = "auto",
    kernels: str = "auto",
    timing_cache: PathLike | None = None,
    tf32: bool = True,
    compute_capabilities: Sequence[str] = (),
    verify: bool | None = None,
    libraries: Libraries = (),
) -> BuildReport:
    """Builds a TensorRT engine from an ONNX file, in the file's own precision.

    Args:
        onnx_path: The ONNX file to read.
        path: The engine to write.
        shapes: Each dynamic input's smallest, usual and largest shapes. The default is the export's
            example. For an input whose values set a shape, such as the `k` of TopK, give those
            values instead.
        backend: "tensorrt", which can use our plugins, "tensorrt_rtx", which uses the nodes' bodies
            and needs no GPU to build, or "auto".
        kernels: As for `load`.
        timing_cache: A file that TensorRT reads if it exists, and then writes.
        tf32: False asks for true fp32 products.
        compute_capabilities: The GPUs that TensorRT-RTX builds for, such as ["7.5", "8.9"]. The
            default covers the local GPU.
        verify: By default the engine is run against the file where it can run, and a mismatch is
            logged as a warning. With True, a mismatch or a check that cannot be made is an error,
            and nothing is written. False skips the check.
        libraries: TensorRT plugins for the builder, and ONNX Runtime libraries for the check.

    Returns:
        A report, which prints as a summary.

    Example:
        >>> report = opgraft.build_engine("model.onnx", "model.engine")
        >>> report.path.name, report.mismatch
        ('model.engine', None)
    """
    started = time.perf_counter()
    source, target = require_file(onnx_path), Path(path)
    named = checked_libraries(libraries)
    for file, output in itertools.product((source, *named), filter(None, (target, timing_cache))):
        require_distinct(file, Path(output))
    require_choice("verify", verify, (None, True, False))
    if isinstance(compute_capabilities, str):
        compute_capabilities = [compute_capabilities]
    model = read_model(source)
    for weights in external_files(source, tensors(model)):
        for output in filter(None, (target, timing_cache)):
            require_distinct(weights, Path(output))
    if timing_cache:
        require_distinct(Path(timing_cache), target)
    inputs, example = interface(model)[0], example_shapes(model)
    check_names("input", list(shapes or {}), inputs)
    chosen = _choose_backend(backend, bool(compute_capabilities), for_tensorrt(named))
    nodes = place(model, kernels, chosen.name)
    if chosen.name == "tensorrt_rtx":
        use_bodies_for_rtx(model)
    _prepare(model, nodes, tf32, source.parent)

    targets, notes = _rtx.Targets(), []
    if chosen.name == "tensorrt_rtx":
        _rtx.refuse_what_it_lacks(model)
        _rtx.allow_unfused_attention(model)
        _rtx.part_softmax_from_its_guard(model)
        targets = _rtx.choose_targets(chosen.trt, compute_capabilities)
        notes.append(targets.note)
        if timing_cache:
            timing_cache = None
            notes.append("the timing cache was left alone, as TensorRT-RTX times no kernels")
    builder = chosen.builder()
    chosen.load_named(named)
    for package in packages_of(model):
        chosen.load_plugins(package)
    if verify is not False and (reason := _why_it_cannot_run(chosen, targets)):
        if verify:
            raise UnavailableError(f"cannot verify the engine: {reason}. Or build it unverified")
        verify = False
        notes.append(f"the engine was not checked: {reason}")

    with staging(target) as folder:
        _log.info("Parsing %s", source)
        network, parser = _network.parse(chosen, builder, model, source)
        name, left_out = network_name(metadata_with_error(model))
        notes += left_out
        if name:
            network.name = name
        del model
        profile, defaults = choose_profile(network, inputs, shapes or {}, example)
        config = builder.create_builder_config()
        add_profile(builder, config, network, inputs, profile)
        targets.apply(config)
        if not tf32:
            config.clear_flag(chosen.trt.BuilderFlag.TF32)
        cache = timing_cache and _attach_timing_cache(chosen, config, Path(timing_cache))
        check = None
        if verify is not False:
            check, omissions = _prepare_check(
                source, profile, tf32, folder, named, required=bool(verify)
            )
            notes += omissions

        engine = _network.serialize(chosen, builder, network, config)
        if engine is None:
            hint = f" ({targets.note})" if targets.members else ""
            raise OpgraftError(
                f"{chosen.name} could not build {source}{hint}: {chosen.take_errors()}"
            )
        (staged := folder / target.name).write_bytes(memoryview(engine))
        del engine, network, parser  # the check needs the memory

        again = functools.partial(build_engine, backend=chosen.name, kernels=kernels, tf32=tf32)
        outcome = check.run(staged, chosen.name, again) if check else Outcome()
        if outcome.mismatch and verify:
            raise VerificationError(f"{outcome.mismatch}; nothing was written")
        if outcome.mismatch:
            _log.warning("%s; %s", outcome.mismatch, _VERIFY_LATER)
        publish(staged, target)
    if timing_cache and cache:
        write_atomically(Path(timing_cache), memoryview(cache.serialize()))
    return BuildReport(
        target,
        chosen.name,
        chosen.trt.__version__,
        nodes,
        target.stat().st_size,
        time.perf_counter() - started,
        defaults + notes,
        outcome.error,
        outcome.tolerance,
        outcome.mismatch,
        outcome.flipped,
    )
