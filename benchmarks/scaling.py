"""Each operator at ten times its usual size, and off its fast path, beside its usual self."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from . import cpu, gpu, workloads
from .report import Row, Target
from .timing import on_cpu, on_gpu, require_close
from .workloads import Workload

USUAL = "ours, at the usual size"
_NOISE = 1.25  # also allows for a usual size that fits a cache

# The maker, then its arguments: usual, tenfold, and with odd sizes.
_SIZES: dict[
    str, tuple[Callable[..., Workload], tuple[int, ...], tuple[int, ...], tuple[int, ...]]
] = {
    "tin_shift": (workloads.tin_shift, (8, 8, 64, 3136), (80, 8, 64, 3136), (8, 8, 68, 2951)),
    "interlace": (workloads.interlace, (8, 8, 64, 3136), (80, 8, 64, 3136), (8, 8, 68, 2951)),
    "norm": (workloads.norm, (16, 256, 56, 56), (160, 256, 56, 56), (16, 255, 55, 57)),
    "masked_conv": (
        workloads.masked_conv,
        (1, 256, 100, 168),
        (10, 256, 100, 168),
        (1, 255, 101, 167),
    ),
    "attention": (
        workloads.attention,
        (1, 32, 50, 84, 5600),
        (10, 32, 50, 84, 5600),
        (1, 31, 51, 83, 5601),
    ),
    "deform_conv": (workloads.deform_conv, (1, 256, 50, 84), (10, 256, 50, 84), (1, 255, 51, 83)),
    "nms": (workloads.nms, (3000,), (30_000,), (3001,)),
    "rotated_iou": (workloads.rotated_iou, (2000, 200), (20_000, 200), (2001, 199)),
}


def _unaligned(work: Workload) -> Workload:
    inputs = tuple(F.pad(t.flatten(), [1, 0])[1:].view(t.shape) for t in work.inputs)
    return dataclasses.replace(work, name=f"{work.name}, unaligned", inputs=inputs)


def _growth(usual: Workload, large: Workload) -> float:
    """NMS compares each box with the kept ones. Everything else grows as its input."""
    if not usual.name.startswith("NMS"):
        return 10
    return 10 * len(large.ours(*large.arguments)) / len(usual.ours(*usual.arguments))


def _rows(name: str, device: str) -> Iterator[Row]:
    make, *sizes = _SIZES[name]
    usual, large, odd = (make(*size) for size in sizes)
    if device == "gpu":
        usual, large, odd = (work.on_gpu(torch.float16) for work in (usual, large, odd))
    tolerance = gpu.TOLERANCES[torch.float16] if device == "gpu" else 1e-5
    for work in (large, _unaligned(odd)):
        require_close("ours", work.ours(*work.arguments), work.peer(*work.arguments), tolerance)
        runs = {"ours": work, USUAL: usual}
        if device == "gpu":
            rivals = {key: partial(each.ours, *each.arguments) for key, each in runs.items()}
            timings = on_gpu(rivals, 0, [USUAL], graphs=name != "nms")
        else:
            timings = on_cpu({key: cpu.exported(each) for key, each in runs.items()}, 0, [USUAL])
        targets = [
            Target(USUAL, _NOISE * _growth(usual, work)),
            Target(USUAL, _NOISE * 10, of="peak"),
        ]
        yield Row(work.name, timings, targets if work is large else [])


GROUPS = {
    f"{device}/scaling/{name}": partial(_rows, name, device)
    for device in ("cpu", "gpu")
    for name in _SIZES
}
