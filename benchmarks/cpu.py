"""Two threads in fp32: our export beside the stock one in ONNX Runtime, and beside PyTorch."""

import itertools
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

import opgraft
from opgraft import ops

from . import workloads
from .report import Row, Target
from .timing import BUDGET, COPY, DENSE, NATIVE, Run, Timing, on_cpu, summarise
from .workloads import Workload

THREADS = 2
STOCK = "the stock export"


class _Call(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], weights: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.function, self.weights = function, weights

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, *self.weights)


def exported(work: Workload, stock: Callable[..., Any] | None = None, kernels: str = "all") -> Run:
    """Our export of the workload, or torch's of `stock`, ready to run in ONNX Runtime."""
    names = [f"input_{i}" for i in range(len(work.inputs))]
    with tempfile.TemporaryDirectory() as folder:
        path, model = Path(folder, "m.onnx"), _Call(stock or work.ours, work.weights).eval()
        if stock:
            torch.onnx.export(model, work.inputs, path, input_names=names, verbose=False)
        else:
            opgraft.to_onnx(model, work.inputs, path, input_names=names, verify=False)
        runner = opgraft.load(path, device="cpu", kernels=kernels, threads=THREADS)
    feeds = {name: tensor.numpy() for name, tensor in zip(names, work.inputs, strict=True)}
    return partial(runner.run, feeds)


def copy_of(tensor: Tensor) -> Run:
    return partial(torch.zeros_like(tensor).copy_, tensor)


def _compiled(work: Workload) -> dict[str, Run]:
    torch.compiler.reset()
    run = partial(torch.compile(work.peer), *work.arguments)
    run()
    return {"torch.compile": run}


def _row(
    work: Workload, at_least: float | None, others: dict[str, Run], tolerance: float = 1e-5
) -> Row:
    """Our own body is a rival too, as `kernels="auto"` has to choose between the two."""
    rivals = {
        "ours": exported(work),
        "ours, as its body": exported(work, kernels="none"),
        STOCK: exported(work, work.peer),
    }
    return Row(work.name, on_cpu(rivals | others, tolerance), [Target(STOCK, at_least=at_least)])


def _memory_bound(work: Workload, at_least: float | None) -> Iterator[Row]:
    yield _row(work, at_least, _compiled(work) | {COPY: copy_of(work.inputs[0])})


def tin_shift() -> Iterator[Row]:
    return _memory_bound(workloads.tin_shift(8, 8, 64, 3136), 5)


def interlace() -> Iterator[Row]:
    return _memory_bound(workloads.interlace(8, 8, 64, 3136), None)


def norm() -> Iterator[Row]:
    return _memory_bound(workloads.norm(16, 256, 56, 56), 1.5)


def first_of(function: Callable[..., Any], *args: Any) -> Run:
    return lambda: function(*args)[0]


def norm_training() -> Iterator[Row]:
    """Eager, beside torch's own CPU kernels."""
    for shape, last in itertools.product([(16, 256, 56, 56), (64, 2048, 7, 7)], (False, True)):
        x = torch.randn(shape).contiguous(
            memory_format=torch.channels_last if last else torch.contiguous_format
        )
        grad, weight, bias = torch.randn_like(x), torch.randn(shape[1]), torch.randn(shape[1])
        forward = (x, weight, bias, None, None, True, 0.1, 1e-5)
        saved = torch.native_batch_norm(*forward)[1:]
        backward = (grad, x, weight, None, None, *saved, True, 1e-5, [True] * 3)
        for name, ours, theirs in [
            (
                "forward",
                first_of(ops.batch_norm_forward, x, weight, bias),
                first_of(torch.native_batch_norm, *forward),
            ),
            (
                "backward",
                first_of(ops.batch_norm_backward, grad, x, weight, *saved),
                first_of(torch.ops.aten.native_batch_norm_backward, *backward),
            ),
        ]:
            title = f"Norm training {name} {list(shape)}{' channels-last' if last else ''}"
            timings = on_cpu({"ours": ours, "torch": theirs, COPY: x.clone}, 1e-4)
            yield Row(title, timings, [Target("torch", at_least=1)])


def masked_conv() -> Iterator[Row]:
    """The stock export is a dense convolution, so it is also the hardware's limit."""
    for active, blobs, at_least in [
        (0.01, False, None),
        (0.1, False, 4),
        (0.1, True, 4),
        (0.3, False, None),
        (1.0, False, 0.7),
    ]:
        yield _row(
            workloads.masked_conv(1, 256, 100, 168, active=active, blobs=blobs), at_least, {}
        )


def attention() -> Iterator[Row]:
    for queries, at_least in ((5600, 16), (300, None)):
        work = workloads.attention(1, 32, 50, 84, queries)
        yield _row(work, at_least, _compiled(work) | {COPY: copy_of(work.inputs[0])})


def three_level_attention() -> Iterator[Row]:
    """Twelve samples for each head, as RT-DETR and D-FINE have, which do not fill a vector."""
    for (height, width, queries), points in itertools.product(
        [(46, 72, 4356), (80, 80, 300)], [None, [3, 6, 3]]
    ):
        work = workloads.attention(1, 32, height, width, queries, depth=3, points=points)
        yield _row(work, 12, {})


def deform_conv() -> Iterator[Row]:
    work = workloads.deform_conv(1, 256, 50, 84)
    dense = exported(replace(work, inputs=work.inputs[:1]), partial(F.conv2d, padding=1))
    yield _row(work, 1, {"torchvision": partial(work.peer, *work.arguments), DENSE: dense})


def roi_align() -> Iterator[Row]:
    """The stock export is ONNX Runtime's own RoiAlign."""
    for samples, at_least in ((2, 10), (0, 10)):
        work = workloads.roi_align(256, 100, 168, 1000, samples)
        yield _row(work, at_least, {"torchvision": partial(work.peer, *work.arguments)})
    work = workloads.pyramid_roi_align(256, 200, 336, 1000)
    rivals = {
        "ours": exported(work),
        "ours, as its body": exported(work, kernels="none"),
        "torchvision": partial(work.peer, *work.arguments),
    }
    yield Row(work.name, on_cpu(rivals))


def resampling() -> Iterator[Row]:
    yield _row(workloads.deform_roi_pool(256, 100, 168, 1000), 5, {}, 1e-4)
    yield _row(workloads.carafe(256, 50, 84), 5, {})


def nms() -> Iterator[Row]:
    for count in (1000, 10_000, 30_000):
        work = workloads.nms(count)
        yield _row(work, 1, {"torchvision": partial(work.peer, *work.arguments)}, 0)


def multiclass_nms() -> Iterator[Row]:
    for above in (0.02, 0.9):
        work = workloads.multiclass_nms(1000, 80, above)
        rivals = {
            "ours": exported(work),
            "ours, as its body": exported(work, kernels="none"),
            "torchvision": partial(work.peer, *work.arguments),
        }
        yield Row(work.name, on_cpu(rivals))


def rotated_iou() -> Iterator[Row]:
    work = workloads.rotated_iou(2000, 200)
    rivals = {
        "ours": exported(work),
        "ours, as its body": exported(work, kernels="none"),
        "Shapely": partial(work.peer, *work.arguments),
    }
    yield Row(work.name, on_cpu(rivals))


def focal_loss() -> Iterator[Row]:
    """Eager, with its gradient."""
    logits, labels = torch.randn(200_000, 80, requires_grad=True), torch.randint(81, (200_000,))
    hits = F.one_hot(labels, 81)[:, :80].float()
    for gamma in (2.0, 1.5):
        losses = {
            "ours": partial(ops.sigmoid_focal_loss, logits, labels, gamma),
            "torchvision": partial(torchvision.ops.sigmoid_focal_loss, logits, hits, gamma=gamma),
        }
        rivals = {
            name: lambda loss=loss: torch.autograd.grad(loss(reduction="sum"), logits)
            for name, loss in losses.items()
        }
        name = f"Sigmoid focal loss of {list(logits.shape)} with its gradient, gamma {gamma}"
        yield Row(name, on_cpu(rivals, rounds=4))


def call_overhead() -> Iterator[Row]:
    """The whole time of an eager call on a few elements."""
    x, shift, one = torch.randn(1, 2, 2, 4), torch.ones(1, 2, dtype=torch.int32), torch.ones(2)
    mask, weight = torch.zeros(1, 2, 4, dtype=torch.bool), torch.randn(2, 2, 1, 1)
    offset, gate, boxes = torch.ones(1, 2), torch.ones(1, 2, 2), torch.ones(2, 5)
    levels, at = (shift.new_tensor([[1, 2]]), shift.new_zeros(1)), torch.rand(1, 1, 2, 1, 1, 2)
    weights = torch.rand(1, 1, 2, 1, 1)
    calls = {
        "tin_shift": lambda: ops.tin_shift(x, shift),
        "temporal_interlace": lambda: ops.temporal_interlace(x, offset, gate),
        "batch_norm": lambda: ops.batch_norm(x, one, one, one, one),
        "masked_conv2d": lambda: ops.masked_conv2d(x, mask, weight, one),
        "ms_deform_attn": lambda: ops.ms_deform_attn(x, *levels, at, weights),
        "deform_conv2d": lambda: ops.deform_conv2d(x, x, weight, one),
        "nms_padded": lambda: ops.nms_padded(boxes, one, 0.5, 2),
        "box_iou_rotated": lambda: ops.box_iou_rotated(boxes, boxes),
    }
    calls[NATIVE] = lambda: F.conv2d(x, weight, one)
    rounds = [[timeit.timeit(call, number=500) / 500 for call in calls.values()] for _ in range(31)]
    timings = dict(zip(calls, map(summarise, zip(*rounds, strict=True)), strict=True))
    scale = {NATIVE: timings.pop(NATIVE)}
    for name, ours in timings.items():
        yield Row(f"Eager {name} call", {"ours": ours} | scale)


def start_up() -> Iterator[Row]:
    command = [sys.executable, "-m", "opgraft", "--help"]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    ours = summarise(timeit.repeat(run, number=1, repeat=9))
    yield Row("opgraft --help", {"ours": ours, BUDGET: Timing(0.3)}, [Target(BUDGET, 1)])


KERNELS = [
    tin_shift,
    interlace,
    norm,
    norm_training,
    masked_conv,
    attention,
    three_level_attention,
    deform_conv,
    roi_align,
    resampling,
    nms,
    multiclass_nms,
    rotated_iou,
    focal_loss,
]
GROUPS = [*KERNELS, call_overhead, start_up]
