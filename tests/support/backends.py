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
from opgraft.runtime._inline import drop_bodies, inline
from opgraft.runtime._onnx_runner import OnnxRunner, why_no_cuda_provider

from .. import simulator
from . import gpu, native, plugin_host
from .case import TOLERANCES, to_numpy, to_torch


@functools.cache
def worker(kind):
    """An instruction set of the real library, or "sanitized" for the build with sanitizers."""
    if kind == "sanitized":
        made = native.Worker(native.built("sanitized"), native.sanitized())
    else:
        made = native.Worker(core_library(), {"OPGRAFT_CPU": kind})
    atexit.register(made.close)
    return made


def need_torch_gpu():
    gpu.need_gpu()
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")


def need_cuda_provider():
    gpu.need_gpu()
    if reason := why_no_cuda_provider():
        pytest.skip(reason)


def need_engines(backend):
    gpu.need_real_gpu("an engine")
    need_package(backend)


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
    outputs, used = worker(kind)("launch", case.op.name, arrays_of(inputs), case.attr_values)
    if kind not in ("sanitized", used):
        pytest.skip(f"this processor has no {kind}")
    return list(map(to_torch, outputs))


def proving_the_launch(run):
    """On the simulator, checks that our kernels ran, and on the stream that they were given."""

    def checked(case, inputs, *, simulate=None, **options):
        if simulate:
            gpu.need_simulator()
        if not simulator.ACTIVE:
            return run(case, inputs, **options)
        with simulator.watching(**simulate or {}) as record:
            outputs = run(case, inputs, **options)
        if all(tensor is None or tensor.numel() for tensor in inputs):
            assert bool(record.launches) == any(output.numel() for output in outputs)
        assert not any(launch.on_default_stream for launch in record.launches)
        assert not record.calls["empty fill"]
        return outputs

    return checked


@proving_the_launch
def direct(case, inputs, **options):
    """Through the C interface, with an allocation of the exact size for each tensor."""
    outputs = gpu.launch(case.op, arrays_of(inputs), case.attr_values, **options)
    return [to_torch(output.numpy()) for output in outputs]


@proving_the_launch
def pytorch_cuda(case, inputs):
    need_torch_gpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        return [output.cpu() for output in pytorch(case, inputs, "cuda")]


def plugin_fields(case):
    return {
        attr.name: np.array(value, "float32" if attr.type == "float" else "int32")
        for attr, value in zip(case.op.attrs, case.attr_values, strict=True)
    }


def _plugin_call(case, inputs, dynamic=True, fields=None):
    arrays = arrays_of(inputs)
    largest = [
        [extent + 3 * (dynamic and axis in axes) for axis, extent in enumerate(array.shape)]
        for array, axes in zip(arrays, case.dynamic_axes(), strict=True)
    ]
    # For a bad case, which never gets that far.
    outputs = [np.empty(0, name) for name in case.op.signatures[0][len(arrays) :]]
    if not case.message:
        outputs = [to_numpy(output) for output in pytorch(case, inputs)]
    return (
        case.op.onnx_type,
        plugin_fields(case) if fields is None else fields,
        arrays,
        largest,
        [np.zeros_like(o) for o in outputs],
    )


def plugin(case, inputs, driver="driver", **options):
    """In a worker, under the host's sanitizers and always on the simulator."""
    path = native.built(driver, native.NO_HEADERS if driver == "driver" else native.NO_HEADERS_10)
    call = _plugin_call(case, inputs, **options)
    return list(map(to_torch, worker("sanitized")("drive", path, native.built("sanitized"), *call)))


@proving_the_launch
def plugin_cuda(case, inputs):
    gpu.need_gpu()
    if simulator.ACTIVE:
        path = native.built("driver_simulated", file="simulator/libdriver_simulated.so")
    else:
        path = native.built("driver_cuda")
    outputs = plugin_host.drive(path, plugin_library(), *_plugin_call(case, inputs))
    return list(map(to_torch, outputs))


def model_of(case, inputs, dynamic=True):
    tensors = [
        (str(array.dtype), [axes.get(i, d) if dynamic else d for i, d in enumerate(array.shape)])
        for array, axes in zip(arrays_of(inputs), case.dynamic_axes(), strict=True)
    ]
    return single_node_model(case.op, tensors, case.attr_values)


def feeds_of(case, inputs):
    return {arg.name: to_numpy(tensor) for arg, tensor in zip(case.op.inputs, inputs, strict=True)}


def onnxruntime(case, inputs, how="kernel", device="cpu"):
    if device == "cuda":
        need_cuda_provider()
    model = model_of(case, inputs, dynamic=how != "inlined")
    if how == "kernel":
        drop_bodies(model, {case.op.onnx_type})  # so that nothing but the kernel can run
    elif how == "inlined":
        inline(model, {case.op.name})
    kernels = "all" if how == "kernel" else "none"
    runner = OnnxRunner(model, gpu.first() if device == "cuda" else None, kernels, tf32=False)
    assert all(node.runs_as == how for node in runner.nodes)
    return list(map(to_torch, runner.run(feeds_of(case, inputs)).values()))


def engine(case, inputs, backend):
    need_engines(backend)
    plugins = backend == "tensorrt"
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(folder, "case.onnx"), Path(folder, "case.engine")
        source.write_bytes(model_of(case, inputs, dynamic=False).SerializeToString())
        kernels = "all" if plugins and plugin_library() else "none"
        report = opgraft.build_engine(
            source, built, backend=backend, kernels=kernels, tf32=False, verify=False
        )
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
    ops: tuple = ()  # where it is for some operators only
    tolerance: float | None = None  # where it is not the dtype's

    def signatures(self, case):
        if self.ops and case.op.name not in self.ops:
            return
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
CONVOLUTIONS = ("masked_conv2d", "deform_conv2d")
# Between them these reach every kernel, and compute-sanitizer runs them.
DIRECT = [
    Backend("direct", _with(direct, misalign=False), gpu=True, every_signature=True),
    Backend("direct_unaligned", _with(direct, misalign=True), gpu=True),
    Backend(
        "direct_tf32",
        _with(direct, tf32=True),
        gpu=True,
        dtypes=("float32",),
        ops=CONVOLUTIONS,
        tolerance=TOLERANCES["tf32"],
    ),
]
BACKENDS = [
    Backend("pytorch", pytorch, dtypes=ON_CPU, every_signature=True),
    Backend("avx512", _with(cpu, kind="avx512"), dtypes=ON_CPU),
    Backend("avx2", _with(cpu, kind="avx2"), dtypes=ON_CPU),
    Backend("baseline_asan", _with(cpu, kind="sanitized"), dtypes=ON_CPU),
    *DIRECT,
    Backend("sm_75", _with(direct, simulate={"architecture": 75, "backwards": True}), gpu=True),
    Backend("plugin_asan", plugin, graph=True),
    Backend("ort", onnxruntime, graph=True, every_signature=True),
    Backend("ort_body", _with(onnxruntime, how="body"), graph=True, body=True, dtypes=STOCK_CPU),
    Backend(
        "ort_inlined",
        _with(onnxruntime, how="inlined"),
        graph=True,
        body=True,
        dtypes=STOCK_CPU[:1],
    ),
    Backend("pytorch_cuda", pytorch_cuda, gpu=True, every_signature=True),
    Backend("plugin_cuda", plugin_cuda, graph=True, gpu=True),
    Backend(
        "ort_cuda", proving_the_launch(_with(onnxruntime, device="cuda")), graph=True, gpu=True
    ),
    Backend("tensorrt", _with(engine, backend="tensorrt"), graph=True, gpu=True),
    Backend("tensorrt_rtx", _with(engine, backend="tensorrt_rtx"), graph=True, body=True, gpu=True),
]
