"""Two threads in fp32: our export against the stock one in ONNX Runtime, and eager PyTorch."""

import functools
import itertools
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import opgraft
from opgraft import ops

from . import plain
from .timing import Row, Target, on_cpu, require_close

THREADS = 2


class _Call(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def _compare(
    ours: Callable[..., Tensor], stock: Callable[..., Tensor], example: tuple[Tensor, ...]
) -> Callable[..., Row]:
    """Exports both once. The result times them on any inputs of the example's shapes."""
    names = [f"input_{i}" for i in range(len(example))]
    with tempfile.TemporaryDirectory() as folder:
        mine, theirs = Path(folder, "ours.onnx"), Path(folder, "stock.onnx")
        opgraft.to_onnx(_Call(ours), example, mine, input_names=names, verify=False)
        torch.onnx.export(_Call(stock).eval(), example, theirs, input_names=names, verbose=False)
        runners = {
            "ours": opgraft.load(mine, device="cpu", kernels="all", threads=THREADS),
            "the stock export": opgraft.load(theirs, device="cpu", threads=THREADS),
        }

    def measure(name: str, inputs: tuple[Tensor, ...], at_least: float | None) -> Row:
        feeds = {key: tensor.numpy() for key, tensor in zip(names, inputs, strict=True)}
        rivals = {key: functools.partial(runner.run, feeds) for key, runner in runners.items()}
        require_close(*(next(iter(run().values())) for run in rivals.values()), 1e-5)
        return Row(name, on_cpu(rivals), [Target("the stock export", at_least=at_least)])

    return measure


def tin_shift() -> Iterator[Row]:
    inputs = (torch.randn(8, 8, 64, 3136), torch.randint(-2, 3, (8, 4)))
    yield _compare(ops.tin_shift, plain.tin_shift, inputs)("TIN shift [8,8,64,3136]", inputs, 5)


def interlace() -> Iterator[Row]:
    inputs = (torch.randn(8, 8, 64, 3136), torch.randn(8, 4), torch.rand(8, 8, 4))
    measure = _compare(ops.temporal_interlace, plain.temporal_interlace, inputs)
    yield measure("Interlace [8,8,64,3136]", inputs, None)


def norm() -> Iterator[Row]:
    inputs = (torch.randn(16, 256, 56, 56), torch.randn(16, 256, 56, 56))
    state = [torch.randn(256), torch.rand(256) + 0.5, torch.randn(256), torch.randn(256)]
    measure = _compare(
        lambda x, residual: ops.batch_norm(x, *state, residual=residual, activation="relu"),
        lambda x, residual: plain.norm_add_relu(x, residual, *state),
        inputs,
    )
    yield measure("Norm + residual + ReLU [16,256,56,56]", inputs, 1.5)


def norm_training() -> Iterator[Row]:
    """Eager, beside torch's own CPU kernels."""
    torch.set_num_threads(THREADS)
    for shape, last in itertools.product([(16, 256, 56, 56), (64, 2048, 7, 7)], (False, True)):
        x = torch.randn(shape).contiguous(
            memory_format=torch.channels_last if last else torch.contiguous_format
        )
        grad, weight, bias = torch.randn_like(x), torch.randn(shape[1]), torch.randn(shape[1])
        native = functools.partial(
            torch.native_batch_norm, x, weight, bias, None, None, True, 0.1, 1e-5
        )
        saved = native()[1:]
        settings = (weight, None, None, *saved, True, 1e-5, [True] * 3)
        for name, ours, theirs in [
            ("forward", functools.partial(ops.batch_norm_forward, x, weight, bias), native),
            (
                "backward",
                functools.partial(ops.batch_norm_backward, grad, x, weight, *saved),
                functools.partial(torch.ops.aten.native_batch_norm_backward, grad, x, *settings),
            ),
        ]:
            require_close(ours()[0], theirs()[0], 1e-4)
            title = f"Norm training {name} {list(shape)}{' channels-last' * last}"
            yield Row(title, on_cpu({"ours": ours, "torch": theirs}), [Target("torch")])


def masked_conv() -> Iterator[Row]:
    x, weight, bias = torch.randn(1, 256, 100, 168), torch.randn(80, 256, 3, 3), torch.randn(80)
    measure = _compare(
        lambda x, mask: ops.masked_conv2d(x, mask, weight, bias, padding=1),
        lambda x, mask: plain.masked_conv2d(x, mask, weight, bias),
        (x, plain.make_mask(100, 168, 0.1)),
    )
    for active, blobs, at_least in [
        (0.01, False, None),
        (0.1, False, 4),
        (0.1, True, 4),
        (0.3, False, None),
        (1.0, False, 0.7),
    ]:
        name = f"Masked conv 256>80 3x3 on 100x168, {active:.0%} active{' in blobs' * blobs}"
        yield measure(name, (x, plain.make_mask(100, 168, active, blobs)), at_least)


def call_overhead() -> Iterator[Row]:
    """The whole time of an eager call on a few elements."""
    x, shift, one = torch.randn(1, 2, 2, 4), torch.ones(1, 2, dtype=torch.int32), torch.ones(2)
    mask, weight = torch.zeros(1, 2, 4, dtype=torch.bool), torch.randn(2, 2, 1, 1)
    calls = {
        "tin_shift": lambda: ops.tin_shift(x, shift),
        "batch_norm": lambda: ops.batch_norm(x, one, one, one, one),
        "masked_conv2d": lambda: ops.masked_conv2d(x, mask, weight, one),
    }
    for name, call in calls.items():
        seconds = min(timeit.repeat(call, number=1000, repeat=9)) / 1000
        yield Row(f"Eager {name} call", {"ours": seconds, "20 us": 20e-6}, [Target("20 us", 1)])


GROUPS = [tin_shift, interlace, norm, norm_training, masked_conv, call_overhead]
