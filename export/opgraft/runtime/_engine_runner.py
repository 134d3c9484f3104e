"""Runs TensorRT and TensorRT-RTX engines."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import InputError, OpgraftError
from .._onnx.tensors import TensorInfo, spell
from . import _cuda, _tensorrt
from ._arrays import BFLOAT16, Array, DeviceArray
from ._engine_metadata import metadata_in
from ._interrupts import deferred_interrupts
from ._profile import Profile
from ._runner import Runner, check_destination
from ._samples import Shapes, Values

_ALIGNMENT = 256  # of the addresses that TensorRT takes
_DTYPES = {
    "FLOAT": np.dtype("float32"),
    "HALF": np.dtype("float16"),
    "BF16": BFLOAT16,
    **{name.upper(): np.dtype(name) for name in ("bool", "int8", "uint8", "int32", "int64")},
}


class _GrowingOutput:
    """An output whose shape depends on the data. TensorRT asks for its memory during the run.

    The bindings keep every allocator for as long as the context lives, so each output has just one.
    """

    def __init__(self, trt: Any, gpu: _cuda.Gpu) -> None:
        class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
            buffer: _cuda.Buffer | None = None
            shape: tuple[int, ...] | None = None
            failure: OpgraftError | None = None  # the bindings would swallow it

            def reallocate_output_async(self, name: str, memory: int, size: int, *_: Any) -> int:
                try:
                    if self.buffer is None or self.buffer.size < size:
                        self.buffer = _cuda.Buffer(gpu, size)
                except OpgraftError as error:
                    self.failure = OpgraftError(f"no room for {size} bytes of {name}: {error}")
                    return 0
                return self.buffer.pointer

            def notify_shape(self, name: str, shape: Any) -> None:
                self.shape = tuple(shape)

        self._gpu, self.allocator = gpu, Allocator()

    def reset(self) -> None:
        self.allocator.shape = self.allocator.failure = None

    def result(self, info: TensorInfo, kept: bool) -> DeviceArray:
        """The memory goes with a result that the caller keeps, and otherwise serves again."""
        shape, buffer = self.allocator.shape, self.allocator.buffer or _cuda.Buffer(self._gpu, 0)
        if (
            shape is None
            or min(shape, default=0) < 0
            or math.prod(shape) * info.dtype.itemsize > buffer.size
        ):
            got = "no shape" if shape is None else f"the impossible shape {spell(shape)}"
            raise OpgraftError(
                f"TensorRT gave {got} for {info.name}, as 10.16.1 is known to; use another "
                "version, or give that output a fixed size"
            )
        if kept:
            self.allocator.buffer = None
        return DeviceArray(buffer.pointer, shape, info.dtype, self._gpu, buffer)


class EngineRunner(Runner):
    _gpu: _cuda.Gpu

    def __init__(
        self, path: Path, backend: str, gpu: _cuda.Gpu, libraries: Sequence[Path] = ()
    ) -> None:
        self.backend, self._gpu = backend, gpu
        self._backend = library = _tensorrt.backend(backend)
        trt = library.trt
        with gpu.current():
            self._runtime = library.runtime()
            hint = ""
            if backend == "tensorrt":
                library.load_named(libraries)
                # An engine does not say whose plugins it has, and may need none of them.
                hint = "".join(f" ({problem})" for problem in library.load_installed())
            self._engine = engine = library.deserialize(self._runtime, path, hint)
            with deferred_interrupts():
                self._context = engine.create_execution_context()
            if self._context is None:
                raise OpgraftError(f"cannot prepare {path} to run: {library.take_errors()}")
            self._stream, self._finished = _cuda.Stream(gpu), _cuda.Event(gpu)

        self.metadata = metadata_in(engine.name)
        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        fed = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._on_host = {
            name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST
        }
        if on_host := sorted(self._on_host - set(fed)):
            raise InputError(
                f"the engine writes {on_host[0]} to the host, which the runner cannot take; build "
                "it without that output"
            )
        self.outputs = [self._describe(name) for name in names if name not in fed]
        self.inputs = [self._as_in_the_file(self._describe(name)) for name in fed]
        self.engine_names = {info.name: name for info, name in zip(self.inputs, fed, strict=True)}
        """What the engine itself calls each input."""
        self.profile = Profile()
        for info, name in zip(self.inputs, fed, strict=True):
            if engine.is_shape_inference_io(name):
                self._on_host.add(name)
                # The index comes first, though the bindings name these arguments the other way.
                if three := engine.get_tensor_profile_values(0, name):
                    self.profile.values[info.name] = list(map(tuple, three))
            elif "?" in (info.shape or ()):
                three = engine.get_tensor_profile_shape(name, 0)
                self.profile.shapes[info.name] = list(map(tuple, three))
        self._staging: dict[str, _cuda.Buffer] = {}
        self._growing: dict[str, _GrowingOutput] = {}
        self._lock = threading.Lock()

    def profile_by_size(self) -> dict[str, Shapes]:
        """The dynamic inputs' smallest, usual and largest shapes."""
        return self.profile.shapes_by_size()

    def values_by_size(self) -> dict[str, Values]:
        """The smallest, usual and largest values of the inputs that set a shape."""
        return self.profile.values_by_size(self.inputs)

    def layer_times(self, feeds: Mapping[str, Any], runs: int) -> dict[str, float]:
        """Mean milliseconds. TensorRT keeps the profiler, so later runs are slower."""
        total: dict[str, float] = {}

        class Profiler(self._backend.trt.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                total[name] = total.get(name, 0) + milliseconds / runs

        self._context.profiler = self._profiler = Profiler()
        for _ in range(runs):
            self.run(feeds)
        return total

    def _describe(self, name: str) -> TensorInfo:
        kind = self._engine.get_tensor_dtype(name).name
        if kind not in _DTYPES:
            raise InputError(f"the engine's tensor {name} is {kind}, which the runner cannot hold")
        if (layout := self._engine.get_tensor_format(name).name) != "LINEAR":
            raise InputError(
                f"the engine's tensor {name} has the format {layout}, and the runner takes only "
                "LINEAR; build the engine with linear inputs and outputs, as `opgraft build` does"
            )
        shape = tuple("?" if d < 0 else d for d in self._engine.get_tensor_shape(name))
        return TensorInfo(name, _DTYPES[kind], shape)

    def _as_in_the_file(self, info: TensorInfo) -> TensorInfo:
        """Undoes the parser's renaming of an input that is also an output."""
        plain = dataclasses.replace(info, name=info.name.removeprefix(_tensorrt.ECHO_PREFIX))
        return plain if plain in self.outputs else info

    def _staged(self, name: str, size: int) -> _cuda.Buffer:
        if name not in self._staging or self._staging[name].size < size:
            self._staging[name] = _cuda.Buffer(self._gpu, size)
        return self._staging[name]

    def _check_range(
        self, name: str, what: str, got: Sequence[int], three: Sequence[Sequence[int]]
    ) -> None:
        low, _, high = three
        if not all(a <= b <= c for a, b, c in zip(low, got, high, strict=True)):
            raise InputError(
                f"{name} has {what} {spell(got)}, outside the engine's profile of "
                f"{spell(low)} to {spell(high)}; build the engine with a wider one"
            )

    def _set_input(self, given_name: str, array: Array, stream: int) -> Any:
        """Gives what has to stay alive until the engine is queued."""
        name = self.engine_names[given_name]
        if three := self.profile.shapes.get(given_name):
            self._check_range(given_name, "shape", array.shape, three)
            self._require(self._context.set_input_shape(name, array.shape), f"the shape of {name}")
        if name in self._on_host and isinstance(array, DeviceArray):
            _cuda.call("cuStreamSynchronize", stream)
            array = array.numpy()
        if three := self.profile.values.get(given_name):
            self._check_range(given_name, "the values", np.asarray(array).ravel().tolist(), three)
        if isinstance(array, np.ndarray):
            array = np.asarray(array, order="C")
            address, copy = array.ctypes.data, "cuMemcpyHtoDAsync"
            direct = name in self._on_host
        else:
            address, copy = array.pointer, "cuMemcpyDtoDAsync"
            direct = array.nbytes > 0 and address % _ALIGNMENT == 0
        if not direct:
            source, address = address, self._staged(name, array.nbytes).pointer
            if array.nbytes:
                _cuda.call(copy, address, source, array.nbytes, stream)
        self._require(self._context.set_tensor_address(name, address), f"the address of {name}")
        return array

    def _set_output(
        self, info: TensorInfo, destination: Array | None, kept: bool
    ) -> DeviceArray | _GrowingOutput:
        shape = tuple(self._context.get_tensor_shape(info.name))
        if min(shape, default=0) < 0 or info.name in self._growing:
            if isinstance(destination, DeviceArray):
                raise InputError(
                    f"{info.name} has a data-dependent shape, so it cannot be given an array"
                )
            if info.name not in self._growing:
                output = _GrowingOutput(self._backend.trt, self._gpu)
                accepted = self._context.set_output_allocator(info.name, output.allocator)
                self._require(accepted, f"an allocator for {info.name}")
                self._growing[info.name] = output
            self._growing[info.name].reset()
            return self._growing[info.name]
        size = math.prod(shape) * info.dtype.itemsize
        if isinstance(destination, DeviceArray):
            check_destination(info.name, destination, shape)
            if destination.pointer % _ALIGNMENT:
                raise InputError(
                    f"expected the array for {info.name} to be {_ALIGNMENT}-byte aligned"
                )
        if not isinstance(destination, DeviceArray) or size == 0:
            buffer = _cuda.Buffer(self._gpu, size) if kept else self._staged(info.name, size)
            destination = DeviceArray(buffer.pointer, shape, info.dtype, self._gpu, buffer)
        self._require(self._context.set_tensor_address(info.name, destination.pointer), info.name)
        return destination

    def _require(self, accepted: bool, what: str) -> None:
        if not accepted:
            raise InputError(f"the engine refused {what}: {self._backend.take_errors()}")

    def _enqueue(self, stream: int) -> None:
        # With an allocator, TensorRT waits for the device and then calls back into Python.
        with deferred_interrupts() if self._growing else contextlib.nullcontext():
            queued = self._context.execute_async_v3(stream)
        for output in self._growing.values():
            if output.allocator.failure:
                self._backend.take_errors()
                raise OpgraftError(f"the engine failed to run: {output.allocator.failure}")
        if not queued:
            raise OpgraftError(f"the engine failed to run: {self._backend.take_errors()}")

    def _run(
        self,
        feeds: Mapping[str, Array],
        names: Sequence[str],
        into: Mapping[str, Array],
        on_device: bool,
        stream: int | None,
    ) -> dict[str, Array]:
        queue = self._stream.handle if stream is None else stream
        with self._lock, contextlib.ExitStack() as stack:
            # Runs share the context's memory, so one on another stream has to finish first.
            self._finished.hold(queue)
            stack.callback(self._finished.record, queue)
            held = [self._set_input(name, array, queue) for name, array in feeds.items()]
            try:
                unresolved = self._context.infer_shapes()
            except RuntimeError:
                unresolved = True
            self._require(not unresolved, "these shapes together")
            targets = {
                info.name: self._set_output(
                    info, into.get(info.name), on_device and info.name in names
                )
                for info in self.outputs
            }
            self._enqueue(queue)
            if stream is None or any(isinstance(array, np.ndarray) for array in held):
                _cuda.call("cuStreamSynchronize", queue)

            results: dict[str, Array] = {}
            for info in (info for info in self.outputs if info.name in names):
                target = targets[info.name]
                if isinstance(target, _GrowingOutput):
                    target = target.result(info, kept=on_device)
                target = dataclasses.replace(target, _stream=stream)
                stays = on_device or isinstance(into.get(info.name), DeviceArray)
                results[info.name] = target if stays else target.numpy()
            return results
