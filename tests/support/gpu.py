"""Device memory, and kernels launched on it with no host in between. The GPU may be simulated."""

import functools
import os

import numpy as np
import pytest

from opgraft._native import library
from opgraft.runtime import DeviceArray, _cuda

from .. import simulator

# Where a tool reports each read of unwritten memory, poison would only hide those reads.
POISON = not simulator.ACTIVE and "OPGRAFT_INITCHECK" not in os.environ


def need_gpu():
    if _cuda.why_no_gpu():
        pytest.skip("there is no GPU; `make test-gpu` runs this on the simulator")


def need_real_gpu(what):
    need_gpu()
    if simulator.ACTIVE:
        pytest.skip(f"the simulator cannot run {what}")


def need_simulator():
    if not simulator.ACTIVE:
        pytest.skip("this needs the simulator: OPGRAFT_SIMULATE=1 make test-gpu")


@functools.cache
def first():
    need_gpu()
    return _cuda.Gpu(0, primary=True)


def empty(shape, dtype, offset=0):
    """It starts `offset` bytes into its allocation, and ends with it. An empty one is null."""
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    if size == 0:
        return DeviceArray(0, tuple(shape), dtype, first(), None)
    with first().current():
        buffer = _cuda.Buffer(first(), offset + size)
    array = DeviceArray(buffer.pointer + offset, tuple(shape), dtype, first(), buffer)
    if POISON:
        write(array, np.full(size, 0xFF, np.uint8))  # NaN in every floating type
    return array


def write(array, values):
    values = np.ascontiguousarray(values)
    with first().current():
        _cuda.call("cuMemcpyHtoD", array.pointer, values.ctypes.data, values.nbytes)
        _cuda.call("cuStreamSynchronize", 0)


def upload(values, offset=0):
    array = empty(values.shape, values.dtype, offset)
    if values.size:
        write(array, values)
    return array


def launch(op, arrays, attrs, misalign=False, tf32=False):
    """On a stream of its own, which it waits for. `misalign` moves each tensor by one element."""
    specs = [None if array is None else (str(array.dtype), array.shape) for array in arrays]
    plan = library().plan(op, specs, attrs, cuda=True)
    inputs = [None if a is None else upload(a, misalign * a.itemsize) for a in arrays]
    outputs = [
        empty(shape, dtype, misalign * np.dtype(dtype).itemsize)
        for shape, dtype in zip(plan.output_shapes, plan.output_dtypes, strict=True)
    ]
    workspace = empty([plan.workspace], "uint8", int(misalign))
    pointers = [0 if array is None else array.pointer for array in inputs + outputs]
    with first().current():
        stream = _cuda.Stream(first())
        plan.launch(pointers, workspace.pointer, 0, stream.handle, tf32)
        _cuda.call("cuStreamSynchronize", stream.handle)
    return outputs
