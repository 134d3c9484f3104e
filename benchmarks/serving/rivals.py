"""`opgraft serve` against the same runner in Triton's Python backend, in alternating rounds."""

import asyncio
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import uvloop
from numpy.typing import NDArray

import opgraft

from .clients import Grpc, Http, Tensor
from .servers import PATIENCE, Server, opgraft_serve, opgraft_triton, tritonserver

_TOLERANCE = 1e-4
_PROTOCOLS: Mapping[str, type[Http | Grpc]] = {"HTTP": Http, "gRPC": Grpc}
_TWO = {"opgraft": "--workers=2", "Triton": "--instances=2"}


@dataclass(frozen=True)
class Workload:
    title: str
    path: Path
    inputs: NDArray[Any]  # sent in turn, along the first axis
    clients: int
    rounds: int  # short and many, as a shared machine's speed drifts
    requests: int  # in each round
    settings: Sequence[str]  # flags that both servers get, in turn; the first has no batching
    doubled: Sequence[str]  # more, with which each runs the model in two processes

    def flags(self, product: str) -> list[str]:
        return [*self.settings, *(f"{flags} {_TWO[product]}" for flags in self.doubled)]


class _Small(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.classify = torch.nn.Conv2d(3, 8, 3, stride=2), torch.nn.Linear(32, 10)

    def forward(self, x: torch.Tensor) -> Any:
        features = self.conv(x.flatten(0, 1)).relu().flatten(2).unflatten(0, (-1, 4))
        shift = torch.tensor([[1, -1]], dtype=torch.int32).expand(x.shape[0], 2)
        return self.classify(opgraft.ops.tin_shift(features, shift).mean(3).flatten(1))


def small(folder: Path) -> Workload:
    torch.manual_seed(0)
    clips, path = torch.randn(16, 4, 3, 16, 16), folder / "small.onnx"
    opgraft.to_onnx(_Small().eval(), (clips,), path, dynamic_shapes={"x": {0: "batch"}})
    settings = [f"--threads=1 --max-batch={rows}" for rows in (1, 16, 32)]
    return Workload("Small model", path, clips[:, None].numpy(), 32, 21, 1000, settings, settings)


def demo(folder: Path) -> Workload:
    from examples.video_model import build

    (model, (clips,)), path = build(), folder / "video.onnx"
    opgraft.to_onnx(model, (clips,), path, dynamic_shapes={"clips": {0: "batch"}})
    settings = ["--threads=2", "--threads=2 --max-batch=2"]
    doubled = ["--threads=1"]
    return Workload("Demo model", path, clips[:, None].numpy(), 4, 5, 8, settings, doubled)


@dataclass
class _Result:
    rates: list[float]
    latencies: list[float]

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def milliseconds(self, percentile: int) -> float:
        return 1e3 * float(np.percentile(self.latencies, percentile))

    def __str__(self) -> str:
        return (
            f"{self.rate:.5g} requests/s ({min(self.rates):.5g} to {max(self.rates):.5g}), "
            f"p50 {self.milliseconds(50):.4g} ms, p99 {self.milliseconds(99):.4g} ms"
        )


class _Traffic:
    """Each client sends its next request when it has the last answer."""

    def __init__(self, work: Workload, kind: type[Http | Grpc]) -> None:
        runner = opgraft.load(work.path, threads=1)
        self._work, self._kind, self._input = work, kind, runner.inputs[0].name
        self._expected = [runner.run({self._input: array}) for array in work.inputs]

    def _check(self, index: int, reply: Any) -> None:
        answer = self._kind.decode(reply)
        if (answer.status, answer.text) != ("OK", str(index)):
            raise AssertionError(f"request {index} got {answer.status}: {answer.text}")
        for name, want in self._expected[index].items():
            error = np.linalg.norm(np.subtract(answer.outputs[name], want, dtype=np.float64))
            if not error <= _TOLERANCE * np.linalg.norm(want):
                raise AssertionError(f"request {index} got a wrong {name}")

    async def round(self, server: Server, model: str, result: _Result, requests: int) -> None:
        wires = [
            self._kind.encode(model, str(index), [Tensor.of(self._input, array)])
            for index, array in enumerate(self._work.inputs)
        ]
        replies = []

        async def send(client: Http | Grpc, indices: Iterator[int]) -> None:
            for index in indices:
                start = time.perf_counter()
                replies.append((index, await client.send(wires[index])))
                result.latencies.append(time.perf_counter() - start)

        clients = [self._kind() for _ in range(self._work.clients)]
        await asyncio.gather(*(client.open(server) for client in clients))
        indices = (number % len(wires) for number in range(requests))
        start = time.perf_counter()
        await asyncio.wait_for(asyncio.gather(*(send(c, indices) for c in clients)), PATIENCE)
        result.rates.append(requests / (time.perf_counter() - start))
        await asyncio.gather(*(client.close() for client in clients))
        for index, reply in replies:  # off the clock
            self._check(index, reply)


_Entries = Mapping[tuple[str, str], tuple[Server, str]]  # by product and flags, with a model's name


async def _measure(work: Workload, traffic: _Traffic, entries: _Entries) -> dict[Any, _Result]:
    results = {key: _Result([], []) for key in entries}
    for server, model in entries.values():
        await traffic.round(server, model, _Result([], []), work.requests)
    for _ in range(work.rounds):
        for key, (server, model) in entries.items():
            await traffic.round(server, model, results[key], work.requests)
    return results


def _ratios(work: Workload, results: Mapping[tuple[str, str], _Result]) -> Iterator[str]:
    def fastest(product: str, count: int | None) -> _Result:
        return max((results[product, f] for f in work.flags(product)[:count]), key=lambda r: r.rate)

    for title, count in {
        "neither batching": 1,
        "each at its fastest with the model in one process": len(work.settings),
        "each at its fastest": None,
    }.items():
        ours, theirs = fastest("opgraft", count), fastest("Triton", count)
        rate, tail = ours.rate / theirs.rate, ours.milliseconds(99) / theirs.milliseconds(99)
        yield f"{title}: {rate:.2f} x Triton's requests/s, with {tail:.2f} x its p99"


def compare(work: Workload, folder: Path) -> Iterator[str]:
    with ExitStack() as stack:
        entries = {}
        for flags in work.flags("opgraft"):
            server = stack.enter_context(opgraft_serve(work.path, *flags.split()))
            entries["opgraft", flags] = server, work.path.stem
        names = {flags: f"m{i}" for i, flags in enumerate(work.flags("Triton"))}
        for flags, name in names.items():
            where = f"--output={folder / work.path.stem}", f"--name={name}"
            report = opgraft_triton(work.path, "--backend=python", *where, *flags.split())
            if any("was not followed" in note for note in report["notes"]):
                raise AssertionError(f"{work.path} is not batched: {report['notes']}")
        triton = stack.enter_context(tritonserver(report["command"]))
        entries |= {("Triton", flags): (triton, name) for flags, name in names.items()}

        for protocol, kind in _PROTOCOLS.items():
            results = uvloop.run(_measure(work, _Traffic(work, kind), entries))
            lines = [f"{who} {flags}: {result}" for (who, flags), result in results.items()]
            title = f"{work.title}, {protocol}, {work.clients} clients"
            yield "\n    ".join([title, *lines, *_ratios(work, results)])
