"""Serves pickled calls on one build of the core. It imports no torch, so it can run under ASan."""

import ctypes
import pickle
import sys
from contextlib import ExitStack

import ml_dtypes  # noqa: F401  (lets numpy name bfloat16)
import numpy as np

from opgraft._native import Library

from .plugin_host import drive

libc = ctypes.CDLL(None)
library = Library(sys.argv[1])


def poisoned(stack, size):
    """Memory that ends exactly where it should, and holds NaN in every floating type."""
    block = ctypes.c_void_p()
    libc.posix_memalign(ctypes.byref(block), 256, ctypes.c_size_t(size))
    stack.callback(libc.free, block)
    ctypes.memset(block, 0xFF, size)
    return block.value


def launch(name, arrays, attrs):
    """Runs a CPU kernel. Also gives the instruction set that ran."""
    specs = [None if array is None else (str(array.dtype), array.shape) for array in arrays]
    plan = library.plan(library.ops[name], specs, attrs)
    outputs = list(map(np.empty, plan.output_shapes, plan.output_dtypes))
    with ExitStack() as stack:
        pointers = [0 if a is None else poisoned(stack, a.nbytes) for a in arrays + outputs]
        for array, pointer in zip(arrays, pointers, strict=False):
            if array is not None:
                ctypes.memmove(pointer, array.ctypes.data, array.nbytes)
        plan.launch(pointers, poisoned(stack, plan.workspace))
        for array, pointer in zip(outputs, pointers[len(arrays) :], strict=True):
            ctypes.memmove(array.ctypes.data, pointer, array.nbytes)
    return outputs, library.cpu


while sys.stdin.buffer.peek(1):
    function, args = pickle.load(sys.stdin.buffer)
    try:
        result = {"launch": launch, "drive": drive}[function](*args)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)
    sys.stdout.buffer.flush()
