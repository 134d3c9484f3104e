"""Runs TensorRT and TensorRT-RTX engines."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import InputError, OpgraftError, UnavailableError
from . import _cuda, _tensorrt
from ._arrays import BFLOAT16, Array, DeviceArray
from ._runner import Runner, TensorInfo, check_destination, spell
from ._samples import SIZES, Shapes

_ALIGNMENT = 256  # of the addresses that TensorRT takes
_DTYPES = {
    "FLOAT": np.dtype("float32"),
    "HALF": np.dtype("float16"),
    "BF16": BFLOAT16,
    **{name.upper(): np.dtype(name) for name in ("bool", "int8", "uint8", "int32", "int64")},
}


def _output_allocator(trt: Any, gpu: _cuda.Gpu) -> Any:
    """For an output whose shape depends on the data."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        buffer: _cuda.Buffer | None = None
        shape: tuple[int, ...] = ()

        def reallocate_output_async(self, name: str, memory: int, size: int, *_: Any) -> int:
            self.buffer = _cuda.Buffer(gpu, size)
            return self.buffer.pointer

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()


class EngineRunner(Runner):
    _gpu: _cuda.Gpu

    def __init__(self, path: Path, backend: str, gpu: _cuda.Gpu) -> None:
        self.backend, self._gpu = backend, gpu
        self._backend = library = _tensorrt.backend(backend)
        trt = library.trt
        hint = ""
        if backend == "tensorrt":
            try:
                library.load_plugins()
            except UnavailableError as error:  # only an engine with plugins needs them
                hint = f" ({error})"
        with gpu.current():
            library.take_errors()
            self._runtime = trt.Runtime(library.logger)
            self._engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            if engine is None:
                raise InputError(
                    f"cannot load {path}, which is truncated or was built for another GPU or "
                    f"version: {library.take_errors()}{hint}"
                )
            self._context = engine.create_execution_context()
            if self._context is None:
                raise OpgraftError(f"cannot prepare {path} to run: {library.take_errors()}")
            self._stream, self._finished = _cuda.Stream(gpu), _cuda.Event(gpu)

        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        fed = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.inputs = [self._describe(name) for name in fed]
        self.outputs = [self._describe(name) for name in names if name not in fed]
        self._profile = {
            info.name: [tuple(shape) for shape in engine.get_tensor_profile_shape(info.name, 0)]
            for info in self.inputs
            if "?" in (info.shape or ())
        }
        self._on_host = {n for n in fed if engine.get_tensor_location(n) == trt.TensorLocation.HOST}
        self._staging: dict[str, _cuda.Buffer] = {}
        self._lock = threading.Lock()

    def profile_by_size(self) -> dict[str, Shapes]:
        """The dynamic inputs' smallest, usual and largest shapes."""
        return {
            size: {n: three[i] for n, three in self._profile.items()}
            for i, size in enumerate(SIZES)
        }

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
        shape = tuple("?" if d < 0 else d for d in self._engine.get_tensor_shape(name))
        return TensorInfo(name, _DTYPES[kind], shape)

    def _staged(self, name: str, size: int) -> _cuda.Buffer:
        if name not in self._staging or self._staging[name].size < size:
            self._staging[name] = _cuda.Buffer(self._gpu, size)
        return self._staging[name]

    def _set_input(self, name: str, array: Array, stream: int) -> Any:
        """Gives what has to stay alive until the engine is queued."""
        if name in self._profile:
            low, _, high = self._profile[name]
            if not all(a <= b <= c for a, b, c in zip(low, array.shape, high, strict=True)):
                raise InputError(
                    f"{name} has shape {spell(array.shape)}, outside the engine's profile of "
                    f"{spell(low)} to {spell(high)}; build the engine with a wider one"
                )
            self._require(self._context.set_input_shape(name, array.shape), f"the shape of {name}")
        if name in self._on_host and isinstance(array, DeviceArray):
            _cuda.call("cuStreamSynchronize", stream)
            array = array.numpy()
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

    def _set_output(self, info: TensorInfo, destination: Array | None, kept: bool) -> Any:
        """Gives the array that will hold the output, or the allocator that will make it."""
        shape = tuple(self._context.get_tensor_shape(info.name))
        if min(shape, default=0) < 0:
            if isinstance(destination, DeviceArray):
                raise InputError(
                    f"{info.name} has a data-dependent shape, so it cannot be given an array"
                )
            allocator = _output_allocator(self._backend.trt, self._gpu)
            self._context.set_output_allocator(info.name, allocator)
            return allocator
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
            if not self._context.execute_async_v3(queue):
                raise OpgraftError(f"the engine failed to run: {self._backend.take_errors()}")
            if stream is None or any(isinstance(array, np.ndarray) for array in held):
                _cuda.call("cuStreamSynchronize", queue)

            results: dict[str, Array] = {}
            for info in (info for info in self.outputs if info.name in names):
                target = targets[info.name]
                if not isinstance(target, DeviceArray):
                    buffer = target.buffer or _cuda.Buffer(self._gpu, 0)
                    target = DeviceArray(
                        buffer.pointer, target.shape, info.dtype, self._gpu, buffer
                    )
                target = dataclasses.replace(target, _stream=stream)
                stays = on_device or isinstance(into.get(info.name), DeviceArray)
                results[info.name] = target if stays else target.numpy()
            return results
