"""Times rivals in turn, so that drift in the machine's speed reaches them all alike."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

Rivals = Mapping[str, Callable[[], object]]

_CACHE_BYTES = 256 * 2**20  # several times any GPU's L2 cache


@dataclass
class Target:
    """Either ours / rival <= `at_most`, or rival / ours >= `at_least`."""

    rival: str
    at_most: float | None = None
    at_least: float | None = None
    allowance: float = 0.0  # seconds taken off ours

    def judge(self, times: Mapping[str, float]) -> str:
        ours, theirs = times["ours"], times[self.rival]
        if self.at_most:
            met = ours - self.allowance <= self.at_most * theirs
            text = f"{ours / theirs:.2f} x the time of {self.rival} (target <= {self.at_most})"
        else:
            met = theirs / ours >= (self.at_least or 0)
            target = f" (target >= {self.at_least})" if self.at_least else ""
            text = f"{theirs / ours:.2f} x as fast as {self.rival}{target}"
        return text + ("" if met else " MISSED")


@dataclass
class Row:
    name: str
    seconds: dict[str, float]
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        times = ", ".join(f"{name} {value * 1e3:.3g} ms" for name, value in self.seconds.items())
        verdicts = [f"    {target.judge(self.seconds)}" for target in self.targets]
        return "\n".join(
            [f"{self.name}: {times}", *verdicts, *(f"    {note}" for note in self.notes)]
        )


def require_close(got: object, want: object, tolerance: float) -> None:
    """A wrong result is not worth timing."""
    got, want = (torch.as_tensor(value).double() for value in (got, want))
    if not (got - want).norm() <= tolerance * want.norm():
        raise AssertionError(f"relative error {(got - want).norm() / want.norm():.1e}")


def on_cpu(rivals: Rivals, rounds: int = 7, repeats: int = 5) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            time.sleep(0.1)  # lets the last rival's threads stop spinning
            run()
            for _ in range(repeats):
                start = time.perf_counter()
                run()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in samples.items()}


def _replay_of(run: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def on_gpu(rivals: Rivals, graphs: bool = True, rounds: int = 30) -> dict[str, float]:
    """With a cold cache. `graphs=False` is for a rival that cannot be captured."""
    for run in [*rivals.values()] * 3:
        run()
    torch.cuda.synchronize()
    runs = {name: _replay_of(run) if graphs else run for name, run in rivals.items()}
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
    return {name: statistics.median(values) for name, values in samples.items()}


def resident_peak() -> int:
    """This process's most bytes. getrusage would report its parent's, where that is more."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
