"""Checks rivals against ours, then times them in turn, so that drift reaches them all alike."""

import ctypes
import math
import re
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

Run = Callable[[], object]
Rivals = Mapping[str, Run]

# These show what is possible or allowed, and give no result of ours.
COPY, DENSE, NATIVE, BUDGET = LIMITS = (
    "a copy",
    "a dense convolution",
    "a call of torch's conv2d",
    "the budget",
)
_CACHE_BYTES = 256 * 2**20  # several times any GPU's L2 cache
_REPLAY_TOLERANCE = 1e-3  # a peer may add in another order each time


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float = 0.0  # the interquartile range, as a share of the median
    peak: int = 0  # bytes that a first call adds, its outputs included


def summarise(samples: Collection[float], peak: int = 0) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4)
    return Timing(median, (high - low) / median, peak)


def require_close(name: str, got: object, want: object, tolerance: float) -> None:
    """A wrong result is not worth timing."""
    for pair in zip(tree_leaves(got), tree_leaves(want), strict=True):
        ours, theirs = (torch.as_tensor(value).double() for value in pair)
        if ours.shape != theirs.shape or not (ours - theirs).norm() <= tolerance * theirs.norm():
            raise AssertionError(f"the result of {name} is off by more than {tolerance}")


def resident_peak() -> int:
    """This process's most bytes. getrusage would report its parent's, where that is more."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _on_host(run: Run) -> tuple[object, int]:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident_peak()
    return run(), resident_peak() - before


def _on_device(run: Run) -> tuple[object, int]:
    run()  # compiles and autotunes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return run(), torch.cuda.max_memory_allocated() - before


def _checked_peaks(
    rivals: Rivals,
    first_call: Callable[[Run], tuple[object, int]],
    tolerance: float,
    unchecked: Collection[str],
) -> dict[str, int]:
    peaks = {}
    ours, peaks["ours"] = first_call(rivals["ours"])
    for name in rivals.keys() - {"ours"}:
        theirs, peaks[name] = first_call(rivals[name])
        if name not in (*LIMITS, *unchecked):
            require_close(f"ours beside {name}", ours, theirs, tolerance)
    return peaks


def on_cpu(
    rivals: Rivals,
    tolerance: float = 1e-5,
    unchecked: Collection[str] = (),
    rounds: int = 7,
    seconds: float = 0.15,
) -> dict[str, Timing]:
    """In each round a rival runs for about `seconds`, and at least once after warming up."""
    peaks = _checked_peaks(rivals, _on_host, tolerance, unchecked)
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            time.sleep(0.1)  # lets the last rival's threads stop spinning
            run()
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                run()
                samples[name].append(time.perf_counter() - start)
    return {name: summarise(values, peaks[name]) for name, values in samples.items()}


def _replay_of(name: str, run: Run) -> Run:
    """A kernel on another stream runs while it is captured, and is then missing from the graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    for output in tree_leaves(captured):
        output.fill_(math.nan if output.is_floating_point() else -1)
    graph.replay()
    replayed = tree_map(torch.clone, captured)
    require_close(f"a replay of {name}", replayed, run(), _REPLAY_TOLERANCE)
    return graph.replay


def on_gpu(
    rivals: Rivals,
    tolerance: float,
    unchecked: Collection[str] = (),
    graphs: bool = True,
    rounds: int = 30,
) -> dict[str, Timing]:
    """With a cold cache. `graphs=False` is for a row with a rival that cannot be captured."""
    peaks = _checked_peaks(rivals, _on_device, tolerance, unchecked)
    torch.cuda.synchronize()
    runs = {name: _replay_of(name, run) if graphs else run for name, run in rivals.items()}
    # Reading evicts without leaving dirty lines for the next kernel to write back.
    evictor = torch.ones(_CACHE_BYTES // 4, device="cuda")
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in runs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            evictor.sum()
            if not graphs:
                torch.cuda.synchronize()
            start.record()
            run()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / 1e3)
    return {name: summarise(values, peaks[name]) for name, values in samples.items()}
