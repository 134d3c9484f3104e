"""`opgraft doctor --full` on the CUDA back ends, which may be simulated."""

import json
import subprocess
import sys

import pytest

from opgraft._native import library
from opgraft.testing import _backends as backends
from opgraft.testing import simulator

NEEDS = {
    "pytorch-cuda": backends.need_torch_gpu,
    "onnxruntime-cuda": backends.need_cuda_provider,
    "tensorrt": lambda: backends.need_engines("tensorrt"),
    "tensorrt-rtx": lambda: backends.need_engines("tensorrt_rtx"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", NEEDS)
def test_every_operator_passes_in_every_dtype(backend):
    NEEDS[backend]()
    command = [sys.executable, "-m", "opgraft", "doctor", "--full", "--json", "--backend", backend]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["gpus"][0]["name"] == "Simulated GPU") == simulator.ACTIVE
    ops = [op for op in library().ops.values() if op.onnx_type or backend == "pytorch-cuda"]
    results = report["backends"][backend]["results"]
    assert {(each["operator"], each["dtype"], each["status"]) for each in results} == {
        (op.name, dtype, "passed") for op in ops for dtype in ("float32", "float16", "bfloat16")
    }
