"""Serves pickled calls on one build of the core. It imports no torch, so it can run under ASan."""

import ctypes
import pickle
import sys
from contextlib import ExitStack

import ml_dtypes  # noqa: F401  (lets numpy name bfloat16)
import numpy as np

from opgraft._native import CPU, Library

ORDERS = ("forward", "backward", "shuffled")
TRT_TYPES = {"float32": 0, "float16": 1, "int32": 3, "bool": 4, "bfloat16": 7, "int64": 8}
TRT_FIELD_TYPES = {"float32": 1, "int32": 5, "int64": 10}
STREAM = 0x51  # any handle but the default stream's


class State(ctypes.Structure):
    names = ("order", "seed", "ampere", "launches", "mma_calls", "default_stream_calls", "dry_run")
    _fields_ = (*[(name, ctypes.c_int64) for name in names], ("grids", ctypes.c_int64 * 4))


class Field(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("dims", ctypes.c_int64 * 8),
        ("largest", ctypes.c_int64 * 8),
        ("bytes", ctypes.c_int64),
        ("host", ctypes.c_void_p),
    )


libc = ctypes.CDLL(None)
library = Library(sys.argv[1])


def poisoned(stack, size, offset=0):
    """Memory that ends exactly where it should, and holds NaN in every floating type."""
    block = ctypes.c_void_p()
    libc.posix_memalign(ctypes.byref(block), 256, ctypes.c_size_t(size + offset))
    stack.callback(libc.free, block)
    ctypes.memset(block, 0xFF, size + offset)
    return block.value + offset


def reset(order="forward", ampere=True):
    if library.cuda != "emulator":
        return State()
    library.c.opgraft_emulator_state.restype = ctypes.POINTER(State)
    state = library.c.opgraft_emulator_state().contents
    state.order, state.seed, state.ampere = ORDERS.index(order), 1, ampere
    state.launches = state.mma_calls = state.default_stream_calls = state.dry_run = 0
    return state


def counts(state):
    return {name: getattr(state, name) for name in State.names} | {"cpu": library.cpu}


def planned(name, arrays, attrs, cuda):
    specs = [None if array is None else (str(array.dtype), array.shape) for array in arrays]
    plan = library.plan(library.ops[name], specs, attrs, cuda)
    return plan, list(map(np.empty, plan.output_shapes, plan.output_dtypes))


def launch(name, arrays, attrs, cuda, misalign=False, tf32=False, **settings):
    state = reset(**settings)
    plan, outputs = planned(name, arrays, attrs, cuda)
    with ExitStack() as stack:
        pointers = [
            0 if array is None else poisoned(stack, array.nbytes, misalign * array.itemsize)
            for array in arrays + outputs
        ]
        for array, pointer in zip(arrays, pointers, strict=False):
            if array is not None:
                ctypes.memmove(pointer, array.ctypes.data, array.nbytes)
        workspace = poisoned(stack, plan.workspace, int(misalign))
        plan.launch(pointers, workspace, 0 if cuda else CPU, STREAM, tf32)
        for array, pointer in zip(outputs, pointers[len(arrays) :], strict=True):
            ctypes.memmove(array.ctypes.data, pointer, array.nbytes)
    return outputs, counts(state)


def grids(name, specs, attrs):
    """The blocks in a call's first launches on an H100. No kernel runs."""
    state, op = reset(), library.ops[name]
    state.dry_run = 1
    pointers = [256] * (len(op.inputs) + len(op.outputs))
    library.plan(op, specs, attrs, True).launch(pointers, 256, 0, STREAM)
    return state.grids[: state.launches]


def drive(driver, plugins, op_type, fields, arrays, largest, outputs):
    """`fields` maps names to arrays, and `outputs` are arrays of the expected types and shapes."""
    state = reset("shuffled")
    packed = [
        Field(name.encode(), value.ctypes.data, TRT_FIELD_TYPES[str(value.dtype)], value.size)
        for name, value in fields.items()
    ]
    tensors = [
        Tensor(TRT_TYPES[str(a.dtype)], a.ndim, a.shape, tuple(top), a.nbytes, a.ctypes.data)
        for a, top in zip(arrays + outputs, largest + [()] * len(outputs), strict=True)
    ]
    function = ctypes.CDLL(driver).opgraft_drive_plugin
    function.restype = ctypes.c_char_p
    failure = function(
        plugins.encode(),
        op_type.encode(),
        (Field * len(packed))(*packed),
        len(packed),
        (Tensor * len(tensors))(*tensors),
        len(arrays),
        len(outputs),
    )
    if failure:
        raise ValueError(failure.decode())
    return outputs, counts(state)


def planted(fault, order):
    reset(order)
    values = np.arange(1024, dtype=np.float32)
    with ExitStack() as stack:
        x, y = (ctypes.c_void_p(poisoned(stack, values.nbytes)) for _ in range(2))
        ctypes.memmove(x, values.ctypes.data, values.nbytes)
        library.c.opgraft_planted(x, y, fault)
        ctypes.memmove(values.ctypes.data, y, values.nbytes)
    return values


while sys.stdin.buffer.peek(1):
    function, args, kwargs = pickle.load(sys.stdin.buffer)
    try:
        result = globals()[function](*args, **kwargs)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)
    sys.stdout.buffer.flush()
