"""Every way to run one operator. Each takes a case and its inputs, and gives torch tensors."""

import atexit
import functools
import importlib.util
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import opgraft
from opgraft import ops  # noqa: F401  (registers torch.ops.opgraft)
from opgraft._libraries import core_library
from opgraft.graph._single_node import single_node_model
from opgraft.runtime import _cuda
from opgraft.runtime._inline import drop_bodies, inline
from opgraft.runtime._onnx_runner import OnnxRunner, why_no_cuda_provider

from . import native
from .case import to_numpy, to_torch


@functools.cache
def worker(kind):
    """ "emulator", or an instruction set of the real library."""
    if kind == "emulator":
        made = native.Worker(native.emulated(), native.sanitized())
    else:
        made = native.Worker(core_library(), {"OPGRAFT_CPU": kind})
    atexit.register(made.close)
    return made


def need_gpu():
    if reason := _cuda.why_no_gpu():
        pytest.skip(reason)


def need_torch_gpu():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")


def need_package(name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")


def plugin_library():
    try:
        return opgraft.tensorrt_library()
    except opgraft.UnavailableError:
        pytest.skip(native.NO_HEADERS)


def arrays_of(inputs):
    return [None if tensor is None else to_numpy(tensor) for tensor in inputs]


def pytorch(case, inputs, device="cpu"):
    if device == "cuda":
        need_torch_gpu()
    moved = [None if tensor is None else tensor.to(device) for tensor in inputs]
    result = getattr(torch.ops.opgraft, case.op.name)(*moved, *case.attr_values)
    return list(result) if isinstance(result, tuple) else [result]


def cpu(case, inputs, kind):
    outputs, counts = worker(kind)(
        "launch", case.op.name, arrays_of(inputs), case.attr_values, False
    )
    if kind != "emulator" and counts["cpu"] != kind:
        pytest.skip(f"this processor has no {kind}")
    return list(map(to_torch, outputs))


def _emulated_results(inputs, outputs, counts):
    if all(tensor is None or tensor.numel() for tensor in inputs):
        assert (counts["launches"] > 0) == any(output.size for output in outputs)
    assert counts["default_stream_calls"] == 0
    return list(map(to_torch, outputs))


def emulator(case, inputs, **settings):
    arguments = (case.op.name, arrays_of(inputs), case.attr_values, True)
    return _emulated_results(inputs, *worker("emulator")("launch", *arguments, **settings))


def plugin_fields(case):
    return {
        attr.name: np.array(value, "float32" if attr.type == "float" else "int32")
        for attr, value in zip(case.op.attrs, case.attr_values, strict=True)
    }


def plugin(case, inputs, driver="driver", dynamic=True, fields=None):
    if driver == "driver_cuda":
        need_gpu()
    path = native.built(
        driver,
        native.NO_HEADERS
        if driver != "driver_10"
        else "no tensorrt-10/ headers on the include path",
    )
    arrays = arrays_of(inputs)
    largest = [
        [extent + 3 * (dynamic and axis in axes) for axis, extent in enumerate(array.shape)]
        for array, axes in zip(arrays, case.dynamic_axes(), strict=True)
    ]
    # For a bad case, which never gets that far.
    outputs = [np.empty(0, name) for name in case.op.signatures[0][len(arrays) :]]
    if not case.message:
        outputs = [to_numpy(output) for output in pytorch(case, inputs)]
    arguments = (
        case.op.onnx_type,
        plugin_fields(case) if fields is None else fields,
        arrays,
        largest,
        [np.zeros_like(o) for o in outputs],
    )
    if driver == "driver_cuda":
        return list(
            map(to_torch, worker("baseline")("drive", path, plugin_library(), *arguments)[0])
        )
    return _emulated_results(
        inputs, *worker("emulator")("drive", path, native.emulated(), *arguments)
    )


def model_of(case, inputs, dynamic=True):
    tensors = [
        (str(array.dtype), [axes.get(i, d) if dynamic else d for i, d in enumerate(array.shape)])
        for array, axes in zip(arrays_of(inputs), case.dynamic_axes(), strict=True)
    ]
    return single_node_model(case.op, tensors, case.attr_values)


def feeds_of(case, inputs):
    return {arg.name: to_numpy(tensor) for arg, tensor in zip(case.op.inputs, inputs, strict=True)}


def onnxruntime(case, inputs, how="kernel", device="cpu"):
    if device == "cuda" and (reason := why_no_cuda_provider()):
        pytest.skip(reason)
    model = model_of(case, inputs, dynamic=how != "inlined")
    if how == "kernel":
        drop_bodies(model, {case.op.onnx_type})  # so that nothing but the kernel can run
    elif how == "inlined":
        inline(model, {case.op.name})
    gpu = _cuda.Gpu(0, primary=True) if device == "cuda" else None
    runner = OnnxRunner(model, gpu, "all" if how == "kernel" else "none", tf32=False)
    assert all(node.runs_as == how for node in runner.nodes)
    return list(map(to_torch, runner.run(feeds_of(case, inputs)).values()))


def engine(case, inputs, backend):
    need_gpu()
    need_package(backend)
    plugins = backend == "tensorrt"
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(folder, "case.onnx"), Path(folder, "case.engine")
        source.write_bytes(model_of(case, inputs, dynamic=False).SerializeToString())
        kernels = "all" if plugins and plugin_library() else "none"
        report = opgraft.build_engine(source, built, backend=backend, kernels=kernels, tf32=False)
        assert [node.runs_as for node in report.nodes] == ["plugin" if plugins else "body"]
        return list(map(to_torch, opgraft.load(built).run(feeds_of(case, inputs)).values()))


@dataclass(frozen=True)
class Backend:
    name: str
    run: Callable
    graph: bool = False  # takes ONNX nodes, not PyTorch calls
    body: bool = False
    gpu: bool = False
    dtypes: tuple = ("float32", "float16", "bfloat16")
    every_signature: bool = False  # or one for each dtype, in turn from case to case

    def signatures(self, case):
        if (self.graph and not case.op.onnx_type) or (self.body and case.kernels_only):
            return
        turn = (case.operator.cases + case.operator.bad_cases).index(case)
        for dtype in self.dtypes:
            like = "float32" if dtype == "float64" else dtype
            found = [each for each in case.op.signatures if each[0] == like]
            for each in found if self.every_signature else [found[turn % len(found)]]:
                yield [dtype if name == like else name for name in each]


def _with(function, **settings):
    return functools.partial(function, **settings)


ON_CPU = ("float32", "float16", "bfloat16", "float64")
STOCK_CPU = ("float32", "float16")  # ONNX Runtime's own CPU operators mostly lack bfloat16
BACKENDS = [
    Backend("pytorch", pytorch, dtypes=ON_CPU, every_signature=True),
    Backend("avx512", _with(cpu, kind="avx512"), dtypes=ON_CPU),
    Backend("avx2", _with(cpu, kind="avx2"), dtypes=ON_CPU),
    Backend("baseline_asan", _with(cpu, kind="emulator"), dtypes=ON_CPU),
    Backend("emulator", emulator, every_signature=True),
    Backend("emulator_backward_turing", _with(emulator, order="backward", ampere=False)),
    Backend("emulator_shuffled_unaligned", _with(emulator, order="shuffled", misalign=True)),
    Backend("plugin", plugin, graph=True),
    Backend("ort", onnxruntime, graph=True, every_signature=True),
    Backend("ort_body", _with(onnxruntime, how="body"), graph=True, body=True, dtypes=STOCK_CPU),
    Backend(
        "ort_inlined",
        _with(onnxruntime, how="inlined"),
        graph=True,
        body=True,
        dtypes=STOCK_CPU[:1],
    ),
    Backend("pytorch_cuda", _with(pytorch, device="cuda"), gpu=True, every_signature=True),
    Backend("plugin_cuda", _with(plugin, driver="driver_cuda"), graph=True, gpu=True),
    Backend("ort_cuda", _with(onnxruntime, device="cuda"), graph=True, gpu=True),
    Backend("tensorrt", _with(engine, backend="tensorrt"), graph=True, gpu=True),
    Backend("tensorrt_rtx", _with(engine, backend="tensorrt_rtx"), graph=True, body=True, gpu=True),
]
