"""Good and bad requests from many clients at once, each answer checked against its request."""

import asyncio
import gzip
import json
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import uvloop
from numpy.typing import NDArray

import opgraft

from .clients import Answer, Grpc, Http, Tensor
from .servers import PATIENCE, Server, opgraft_serve

CLIENTS = 32
MARKS = 10  # memory is read after each tenth of the requests
WARM_MARKS = 2
FLAT_BYTES = 2 * 2**20  # a leak of 27 bytes a request exceeds this, in 100,000 requests
_MIB = 2**20
_TABLE = np.arange(1, 17, dtype=np.float32)

# The HTTP status, the gRPC code, and words of the message.
_INVALID = "400", "INVALID_ARGUMENT"
_FAULTS = {
    "model": ("404", "NOT_FOUND", "there is no model 'absent{number}'"),
    "name": (*_INVALID, "has no input 'x{number}'"),
    "dtype": (*_INVALID, "expected x to be FP32, got 'FP{number}'"),
    "shape": (*_INVALID, "got [{number}]"),
    "bytes": (*_INVALID, "bytes for x"),
    "elements": ("413", "RESOURCE_EXHAUSTED", "[{huge}, 4, 2, 1]"),
    "garbage": (*_INVALID, "expected"),
    "index": (*_INVALID, "{huge}"),  # it fails in the runtime, inside a batch of good ones
}
_KINDS = [*_FAULTS, *["binary"] * 16, *["json"] * 6, *["gzip"] * 2]


class _Model(torch.nn.Module):
    """Its results are exact, so one wrong bit counts."""

    def forward(self, x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        shift = torch.tensor([[1, -1]], dtype=torch.int32).expand(x.shape[0], 2)
        return opgraft.ops.tin_shift(x, shift) + torch.tensor(_TABLE)[index].view(-1, 1, 1, 1)


def _expected(x: NDArray[Any], index: NDArray[Any]) -> NDArray[Any]:
    shifted = np.zeros_like(x)
    shifted[:, 1:, 0], shifted[:, :-1, 1] = x[:, :-1, 0], x[:, 1:, 1]
    shifted += _TABLE[index].reshape(-1, 1, 1, 1)
    return shifted


@dataclass(frozen=True)
class Case:
    number: int
    kind: str
    x: NDArray[Any]
    index: NDArray[Any]

    @staticmethod
    def draw(number: int) -> "Case":
        random = np.random.default_rng(number)
        kind, rows, width = random.integers([0, 1, 1], [len(_KINDS), 4, 4])
        x = random.standard_normal((rows, 4, 2, 8 * width), np.float32)
        return Case(number, _KINDS[kind], x, random.integers(len(_TABLE), size=rows))

    @property
    def huge(self) -> int:
        return 10**9 + self.number

    def wire(self, client: Http | Grpc) -> bytes:
        """gRPC sends the kinds that only HTTP has as binary."""
        model, x, index = "load", Tensor.of("x", self.x), Tensor.of("index", self.index)
        match self.kind:
            case "model":
                model = f"absent{self.number}"
            case "name":
                x = replace(x, name=f"x{self.number}")
            case "dtype":
                x = replace(x, datatype=f"FP{self.number}")
            case "shape":
                x = replace(x, shape=[self.number])
            case "bytes":
                x = replace(x, content=x.content[:-1])
            case "elements":
                x = replace(x, shape=[self.huge, 4, 2, 1])
            case "index":
                index = Tensor.of("index", np.full_like(self.index, self.huge))
            case "garbage":
                junk = b"\xff" + x.content
                return Http.wrap(model, junk) if isinstance(client, Http) else junk
            case "json" | "gzip" if isinstance(client, Http):
                pairs = (x, self.x), (index, self.index)
                inputs = [tensor.header() | {"data": array.tolist()} for tensor, array in pairs]
                body = json.dumps({"id": str(self.number), "inputs": inputs}).encode()
                if self.kind == "gzip":
                    return Http.wrap(model, gzip.compress(body, 1), "Content-Encoding: gzip")
                return Http.wrap(model, body)
        return client.encode(model, str(self.number), [x, index])

    def accepts(self, answer: Answer) -> bool:
        if self.kind in _FAULTS:
            *statuses, words = _FAULTS[self.kind]
            words = words.format(number=self.number, huge=self.huge)
            return answer.status in statuses and words in answer.text
        mine = (answer.status, answer.text) == ("OK", str(self.number))
        return mine and np.array_equal(answer.outputs["output"], _expected(self.x, self.index))


@dataclass
class Outcome:
    sent: int
    workers: int
    right: Counter[str] = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)
    seconds: float = 0
    counted: float = 0  # by the server
    rows_per_batch: float = 0
    exit_code: int | None = None

    @property
    def answered(self) -> int:
        return self.right.total() + len(self.wrong)

    @property
    def growth(self) -> int:
        warm = self.memory[WARM_MARKS - 1 :]
        return max(warm) - warm[0] if warm else 0

    @property
    def passed(self) -> bool:
        whole = self.right.total() == self.counted == self.sent
        return whole and self.growth <= FLAT_BYTES and self.exit_code == 0

    def __str__(self) -> str:
        bad = sum(self.right[kind] for kind in _FAULTS)
        lines = [
            f"Load: {self.sent} requests from {CLIENTS} clients in {self.seconds:.0f} s, "
            f"with --workers={self.workers}",
            f"{self.right.total() - bad} right results, {bad} right refusals, "
            f"{len(self.wrong)} wrong, {self.sent - self.answered} lost",
            f"the server counted {self.counted:.0f}, ran {self.rows_per_batch:.1f} rows a batch, "
            f"and exited with {self.exit_code}",
            f"resident MiB after each tenth: {' '.join(f'{b / _MIB:.1f}' for b in self.memory)}",
            f"growth after warm-up: {self.growth / _MIB:.2f} MiB (target <= {FLAT_BYTES // _MIB})",
            *self.wrong[:5],
        ]
        return "\n    ".join(lines if self.passed else [*lines, "FAILED"])


async def _client(
    client: Http | Grpc, server: Server, numbers: Iterator[int], out: Outcome
) -> None:
    await client.open(server)
    for number in numbers:
        case = Case.draw(number)
        try:
            reply = await asyncio.wait_for(client.send(case.wire(client)), PATIENCE)
        except (asyncio.TimeoutError, EOFError, ConnectionError):
            break  # this request is lost, and the other clients send the rest
        if case.accepts(answer := client.decode(reply)):
            out.right[case.kind] += 1
        else:
            out.wrong.append(f"request {number} ({case.kind}) got {answer.status}: {answer.text}")
        if out.answered * MARKS // out.sent > len(out.memory):
            out.memory.append(server.memory())
    await client.close()


async def _drive(server: Server, out: Outcome) -> None:
    numbers = iter(range(100, 100 + out.sent))  # "FP32" is no wrong type
    clients = [kind() for kind in (Http, Grpc) for _ in range(CLIENTS // 2)]
    await asyncio.gather(*(_client(client, server, numbers, out) for client in clients))


def run(folder: Path, requests: int, workers: int) -> Outcome:
    example = torch.randn(2, 4, 2, 8), torch.tensor([3, 5])
    dynamic = {"x": {0: "rows", 3: "width"}, "index": {0: torch.export.Dim.DYNAMIC}}
    opgraft.to_onnx(_Model().eval(), example, folder / "load.onnx", dynamic_shapes=dynamic)
    out = Outcome(requests, workers)
    flags = "--max-batch=16", "--threads=1", f"--workers={workers}"
    with opgraft_serve(folder / "load.onnx", *flags) as server:
        start = time.perf_counter()
        uvloop.run(_drive(server, out))
        out.seconds = time.perf_counter() - start
        out.counted = server.metric("opgraft_requests_total")
        rows, batches = (server.metric(f"opgraft_batch_size_{end}") for end in ("sum", "count"))
        out.rows_per_batch = rows / batches
    out.exit_code = server.process.returncode
    return out
