"""Runs ONNX files in ONNX Runtime."""

import contextlib
import ctypes
import functools
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from .._errors import InputError, OpgraftError, UnavailableError, require_module, summary
from .._libraries import for_onnxruntime
from .._onnx.inline import inline
from .._onnx.model import count_by_type, foreign_nodes, interface, metadata_of, read_model
from .._onnx.old_bodies import mend_old_bodies
from .._onnx.quantized import is_quantized
from . import _cuda
from ._arrays import BFLOAT16, Array, DeviceArray, element_type
from ._cuda_graphs import Graphs, cannot_capture
from ._int8 import respell_for_cpu, sums_overflow
from ._onnx_graphs import SessionGraphs, place_of, require_capturable
from ._packing import pack_weights
from ._placement import bodies, onnxruntime_libraries, place
from ._runner import Runner, check_destination

_CUDA_PROVIDER = "CUDAExecutionProvider"
_FATAL_ONLY = 4  # errors come as exceptions, and need not be printed as well


def onnxruntime() -> Any:
    return require_module("onnxruntime", "cpu] or [gpu")


def why_no_cuda_provider() -> str:
    if _CUDA_PROVIDER not in onnxruntime().get_available_providers():
        return (
            "this ONNX Runtime has no CUDA provider; uninstall onnxruntime and install opgraft "
            "with its [gpu] extra"
        )
    return _cuda.why_no_gpu()


@functools.cache
def _preload_cuda_libraries() -> str:
    """Gives what ONNX Runtime says of those that it cannot load, which it would print."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        onnxruntime().preload_dlls()
    return " ".join(printed.getvalue().split())


def _failure(doing: str, error: Exception, hint: str = "") -> OpgraftError:
    """ONNX Runtime's exceptions share no base class."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", summary(error))
    kind = InputError if type(error).__name__.startswith("Invalid") else OpgraftError
    return kind(f"ONNX Runtime failed {doing}: {text}{hint}")


def register_libraries(options: Any, paths: Sequence[Path]) -> None:
    for path in paths:
        try:
            options.register_custom_ops_library(str(path))
        except Exception as error:
            raise _failure(f"to load the library {path}", error) from error


def _host_value(array: NDArray[Any]) -> Any:
    """The value borrows the array's memory."""
    values = onnxruntime().OrtValue
    if array.dtype == BFLOAT16:
        return values.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), element_type(array))
    return values.ortvalue_from_numpy(array)


def _host_array(value: Any) -> NDArray[Any]:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    array = np.empty(value.shape(), dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


class OnnxRunner(Runner):
    backend = "onnxruntime"

    def __init__(
        self,
        source: Path | onnx.ModelProto,
        gpu: _cuda.Gpu | None = None,
        kernels: str = "auto",
        threads: int | None = None,
        tf32: bool = True,
        *,
        folder: Path | None = None,
        optimise: bool = True,
        profile: Path | None = None,
        libraries: Sequence[Path] = (),
        cuda_graph: bool = False,
    ) -> None:
        """A model given in memory is consumed, and its external weights are in `folder`.

        `profile` is a folder for ONNX Runtime's profile.
        """
        ort = onnxruntime()
        model = read_model(source) if isinstance(source, Path) else source
        folder = source.parent if isinstance(source, Path) else folder
        self._gpu = gpu
        self.inputs, self.outputs = interface(model)
        self.metadata = metadata_of(model)
        self.nodes = place(model, kernels, "cuda" if gpu else "cpu")
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or 0
        edited = mend_old_bodies(model, ort.__version__)
        if is_quantized(model) and optimise and not gpu:
            respell_for_cpu(model)
            edited = True
            options.add_session_config_entry("session.x64quantprecision", str(int(sums_overflow())))
        as_bodies = bodies(self.nodes)
        content: str | bytes = str(source)
        # With its library loaded, a node runs as its body only if it has been replaced by it.
        with_kernels = len(as_bodies) < len(self.nodes) or bool(for_onnxruntime(libraries))
        if inlined := (with_kernels or cuda_graph) and bool(as_bodies):
            inline(model, as_bodies)
        if cuda_graph:
            require_capturable(model)
        if gpu and with_kernels:
            edited |= pack_weights(model, folder)
        if with_kernels:
            register_libraries(options, onnxruntime_libraries(model, libraries))
        lacking = "" if libraries else count_by_type(foreign_nodes(model))
        if inlined or edited or not isinstance(source, Path):
            content = model.SerializeToString()
        if folder and isinstance(content, bytes):
            entry = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(entry, str(folder.resolve()))
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            # In the file's order, so that a tensor is freed early, and with no copy of a weight.
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
            options.add_session_config_entry("session.disable_prepacking", "1")
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile / "profile")
        del model

        providers: list[Any] = ["CPUExecutionProvider"]
        if gpu:
            _preload_cuda_libraries()
            settings = {"device_id": gpu.ordinal, "use_tf32": int(tf32)}
            providers.insert(0, (_CUDA_PROVIDER, settings | {"enable_cuda_graph": int(cuda_graph)}))
        try:
            # The provider selects its device, and leaves it selected.
            with gpu.current() if gpu else contextlib.nullcontext():
                session = ort.InferenceSession(content, options, providers, enable_fallback=0)
                self._held = _cuda.Held(gpu, session)
        except Exception as error:
            if cuda_graph and "graph capture" in str(error):
                raise cannot_capture(summary(error)) from error
            what = source if isinstance(source, Path) else "the model"
            hint = lacking and f". Name the library for {lacking} with libraries= (--library)"
            raise _failure(f"to load {what}", error, hint) from error
        if gpu and _CUDA_PROVIDER not in self._session.get_providers():
            raise UnavailableError(
                "ONNX Runtime could not start its CUDA provider; install opgraft with its [gpu] "
                'extra, which brings the CUDA and cuDNN libraries, or pass device="cpu". '
                f"{_preload_cuda_libraries()}".strip()
            )
        self._has_bfloat16 = any(i.dtype == BFLOAT16 for i in [*self.inputs, *self.outputs])
        self._graphs = None
        if gpu and cuda_graph:
            with gpu.current():
                self._graphs = Graphs(gpu)
            self._prepare = SessionGraphs(ort, self._held, gpu, self._graphs.scratch).prepare

    @property
    def _session(self) -> Any:
        return self._held.objects[0]

    def end_profile(self) -> Path:
        return Path(self._session.end_profiling())

    def _run(
        self,
        feeds: Mapping[str, Array],
        names: Sequence[str],
        into: Mapping[str, Array],
        on_device: bool,
        stream: int | None,
    ) -> dict[str, Array]:
        for name, array in feeds.items():
            if isinstance(array, np.ndarray):
                flags = array.flags
                if not (flags.c_contiguous and flags.aligned):  # as kernels assume
                    feeds = {**feeds, name: array.copy()}
        try:
            if self._graphs:
                return self._graphs.run(self._prepare, feeds, names, into, on_device, stream)
            if self._gpu and (on_device or into):
                return self._run_bound(self._gpu, feeds, names, into, on_device, stream)
            return self._run_on_host_arrays(feeds, names)
        except OpgraftError:
            raise
        except Exception as error:
            raise _failure("to run the model", error) from error

    def _run_on_host_arrays(
        self, feeds: Mapping[str, Array], names: Sequence[str]
    ) -> dict[str, Array]:
        if not self._has_bfloat16:
            return dict(zip(names, self._session.run(names, feeds), strict=True))
        values = {name: _host_value(np.asarray(array)) for name, array in feeds.items()}
        results = self._session.run_with_ort_values(names, values)
        return dict(zip(names, map(_host_array, results), strict=True))

    def _blame_the_arrays(
        self, feeds: Mapping[str, Array], names: Sequence[str], into: Mapping[str, Array]
    ) -> None:
        """A bound run gives one kind of error for every cause. A run on host arrays tells which."""
        copies = {n: a.numpy() if isinstance(a, DeviceArray) else a for n, a in feeds.items()}
        results = self._run_on_host_arrays(copies, names)
        for name, destination in into.items():
            check_destination(name, destination, results[name].shape)

    def _run_bound(
        self,
        gpu: _cuda.Gpu,
        feeds: Mapping[str, Array],
        names: Sequence[str],
        into: Mapping[str, Array],
        on_device: bool,
        stream: int | None,
    ) -> dict[str, Array]:
        """The session has a stream of its own, and waits for it before it returns."""
        if stream is not None:
            _cuda.call("cuStreamSynchronize", stream)
        binding = self._session.io_binding()
        for name, array in feeds.items():
            if isinstance(array, DeviceArray):
                binding.bind_input(name, *place_of(array))
            else:
                binding.bind_ortvalue_input(name, _host_value(array))
        for name in names:
            if isinstance(destination := into.get(name), DeviceArray):
                binding.bind_output(name, *place_of(destination))
            else:
                binding.bind_output(name, *(("cuda", gpu.ordinal) if on_device else ("cpu",)))
        binding.synchronize_inputs()
        try:
            self._session.run_with_iobinding(binding)
        except RuntimeError:
            self._blame_the_arrays(feeds, names, into)
            raise
        binding.synchronize_outputs()

        results: dict[str, Array] = {}
        for name, value in zip(names, binding.get_outputs(), strict=True):
            if value.device_name() == "cpu":
                results[name] = _host_array(value)
                continue
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
            owner = _cuda.Held(gpu, self._session, binding, value)
            results[name] = DeviceArray(value.data_ptr(), tuple(value.shape()), dtype, gpu, owner)
        return results
