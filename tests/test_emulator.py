"""The emulator catches planted faults, and the kernels take the paths that they claim."""

import numpy as np
import pytest

from .cases import find
from .support import backends
from .support.case import TOLERANCES, to_torch
from .support.native import WorkerDied

NONE, OVERRUN, NO_BARRIER, NO_WAIT, SHARED_OVERRUN, MISALIGNED, DIVERGENT_BARRIER = range(7)
ORDERS = ["forward", "backward", "shuffled"]
REVERSED = np.arange(1024, dtype=np.float32).reshape(256, 4)[::-1].ravel()


@pytest.mark.parametrize("order", ORDERS)
def test_a_sound_kernel_passes(order):
    assert np.array_equal(backends.worker("emulator")("planted", NONE, order), REVERSED)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("fault", [NO_BARRIER, NO_WAIT])
def test_a_race_gives_poison(fault, order):
    assert np.isnan(backends.worker("emulator")("planted", fault, order)).any()


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (OVERRUN, "heap-buffer-overflow"),
        (SHARED_OVERRUN, "heap-buffer-overflow"),
        (MISALIGNED, "misaligned address"),
        (DIVERGENT_BARRIER, "only some threads of a block reached a barrier"),
    ],
)
def test_a_fault_is_reported(fault, report):
    with pytest.raises(WorkerDied, match=report):
        backends.worker("emulator")("planted", fault, "forward")


@pytest.mark.parametrize("op", ["masked_conv2d", "deform_conv2d"])
@pytest.mark.parametrize("name", ["deep", "large_tiles"])
@pytest.mark.parametrize(
    ("dtype", "tf32", "ampere", "tensor_cores"),
    [
        ("float16", False, True, True),
        ("float16", False, False, True),
        ("bfloat16", False, True, True),
        ("bfloat16", False, False, False),
        ("float32", True, True, True),
        ("float32", True, False, False),
        ("float32", False, True, False),
    ],
)
def test_convolutions_use_tensor_cores_where_they_may(op, name, dtype, tf32, ampere, tensor_cores):
    case = find(op, name)
    signature = next(each for each in case.op.signatures if each[0] == dtype)
    inputs = case.inputs(signature)
    arguments = (case.op.name, backends.arrays_of(inputs), case.attr_values, True)
    outputs, counts = backends.worker("emulator")("launch", *arguments, tf32=tf32, ampere=ampere)
    assert (counts["mma_calls"] > 0) == tensor_cores
    tolerance = TOLERANCES["tf32" if tf32 and ampere else dtype]
    case.check(inputs, list(map(to_torch, outputs)), signature, tolerance)
