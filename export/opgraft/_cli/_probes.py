"""Runs TIN shift on one back end, for `opgraft doctor`, and prints the outcome as JSON."""

import functools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import OpgraftError, UnavailableError, require_module, summary
from .._native import library
from ..graph._single_node import single_node_model
from ..runtime import _cuda, build_engine, load
from ..runtime._inline import drop_bodies
from ..runtime._load import onnx_device
from ..runtime._onnx_runner import OnnxRunner, onnxruntime

_FEEDS = {
    "input": np.array([1, 2, 3], "float32").reshape(1, 3, 1, 1),
    "shift": np.array([[1]], "int32"),
}
_SHIFTED = [0, 1, 2]

Outcome = tuple[str, str]


def _model() -> Any:
    tensors = [(str(array.dtype), array.shape) for array in _FEEDS.values()]
    return single_node_model(library().ops["tin_shift"], tensors, [])


def _judge(output: Any, version: str) -> Outcome:
    if (got := output.flatten().tolist()) != _SHIFTED:
        raise OpgraftError(f"TIN shift gave {got} instead of {_SHIFTED}")
    return "available", version


def _require_cuda_kernels() -> None:
    if not library().cuda:
        raise UnavailableError(
            "this build has no CUDA kernels; reinstall opgraft with nvcc on PATH"
        )


def _pytorch(device: str) -> Outcome:
    torch = require_module("torch", "export")
    from .. import ops

    if device == "cuda":
        if not torch.cuda.is_available():
            raise UnavailableError(
                "torch sees no GPU; it needs an NVIDIA GPU, its driver and a CUDA build of torch"
            )
        _require_cuda_kernels()
    output = ops.tin_shift(*(torch.from_numpy(array).to(device) for array in _FEEDS.values()))
    return _judge(output, f"torch {torch.__version__}")


def _onnxruntime(device: str) -> Outcome:
    version, gpu = onnxruntime().__version__, onnx_device(device)
    if gpu:
        _require_cuda_kernels()
    model = _model()
    drop_bodies(model, {node.op_type for node in model.graph.node})  # so only the kernel can run
    return _judge(OnnxRunner(model, gpu, "all").run(_FEEDS)["output"], f"ONNX Runtime {version}")


def _engine(backend: str, kernels: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        source, engine = Path(folder, "probe.onnx"), Path(folder, "probe.engine")
        source.write_bytes(_model().SerializeToString())
        report = build_engine(source, engine, backend=backend, kernels=kernels)
        if reason := _cuda.why_no_gpu():
            return "builds only", f"version {report.version} built an engine, but {reason}"
        return _judge(load(engine).run(_FEEDS)["output"], f"version {report.version}")


PROBES: dict[str, Callable[[], Outcome]] = {
    "pytorch-cpu": functools.partial(_pytorch, "cpu"),
    "pytorch-cuda": functools.partial(_pytorch, "cuda"),
    "onnxruntime-cpu": functools.partial(_onnxruntime, "cpu"),
    "onnxruntime-cuda": functools.partial(_onnxruntime, "cuda"),
    "tensorrt": functools.partial(_engine, "tensorrt", "all"),
    "tensorrt-rtx": functools.partial(_engine, "tensorrt_rtx", "none"),
}

if __name__ == "__main__":
    try:
        status, detail = PROBES[sys.argv[1]]()
    except UnavailableError as error:
        status, detail = "unavailable", str(error)
    except Exception as error:
        status, detail = "broken", f"{summary(error)}; reinstall that runtime and opgraft"
    print(json.dumps({"status": status, "detail": detail}))
