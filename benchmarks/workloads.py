"""Each operator's inputs at a given size, with our call and the peer that checks it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torchvision
from torch import Tensor

from opgraft import ops

from . import plain

IOU_THRESHOLD = 0.5


@dataclass
class Workload:
    name: str
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...] = ()  # these follow the inputs, and are constants in an export

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        return *self.inputs, *self.weights

    def on_gpu(self, dtype: torch.dtype) -> "Workload":
        inputs, weights = (
            tuple(t.to("cuda", dtype if t.is_floating_point() else None) for t in tensors)
            for tensors in (self.inputs, self.weights)
        )
        return replace(self, name=f"{self.name} {dtype}", inputs=inputs, weights=weights)


def tin_shift(*shape: int) -> Workload:
    inputs = torch.randn(shape), torch.randint(-2, 3, (shape[0], 4))
    return Workload(f"TIN shift {list(shape)}", ops.tin_shift, plain.tin_shift, inputs)


def interlace(*shape: int) -> Workload:
    inputs = torch.randn(shape), torch.randn(shape[0], 4), torch.rand(*shape[:2], 4)
    return Workload(
        f"Interlace {list(shape)}", ops.temporal_interlace, plain.temporal_interlace, inputs
    )


def norm(*shape: int, residual: bool = True) -> Workload:
    def ours(x: Tensor, *rest: Tensor) -> Tensor:
        return ops.batch_norm(
            x, *rest[-4:], residual=rest[0] if residual else None, activation="relu"
        )

    def peer(x: Tensor, *rest: Tensor) -> Tensor:
        return plain.norm_add_relu(x, rest[0] if residual else None, *rest[-4:])

    inputs = tuple(torch.randn(shape) for _ in range(1 + residual))
    name = f"Norm{' + residual' if residual else ''} + ReLU {list(shape)}"
    return Workload(name, ours, peer, inputs, tuple(torch.rand(4, shape[1]) + 0.5))


def masked_conv(
    *shape: int, outputs: int = 80, size: int = 3, active: float = 0.1, blobs: bool = False
) -> Workload:
    mask = torch.cat([plain.make_mask(*shape[2:], active, blobs) for _ in range(shape[0])])
    return Workload(
        f"Masked conv {size}x{size} {list(shape)} to {outputs}, "
        f"{active:.0%} active{' in blobs' if blobs else ''}",
        lambda *arguments: ops.masked_conv2d(*arguments, padding=size // 2),
        plain.masked_conv2d,
        (torch.randn(shape), mask),
        (torch.randn(outputs, shape[1], size, size) / 16, torch.randn(outputs)),
    )


def attention(
    batch: int,
    channels: int,
    height: int,
    width: int,
    queries: int,
    *,
    depth: int = 4,
    points: list[int] | None = None,
) -> Workload:
    """Eight heads, which sample `depth` levels at uniformly random places: the caches' worst.

    Each level has four points, unless `points` lists them.
    """
    levels = plain.pyramid(height, width)[:depth]
    per_head = (sum(points),) if points else (depth, 4)
    detail = f", {depth} levels of {points or 4} points" if points or depth != 4 else ""
    shapes = torch.tensor(levels)
    sizes, samples = shapes.prod(1), (batch, queries, 8, *per_head)
    value = torch.randn(batch, int(sizes.sum()), 8, channels)
    # Multiples of 1 / 2048 are exact in fp16, and so is the grid that the peer makes of them.
    locations = torch.randint(2048, (*samples, 2)) / 2048
    return Workload(
        f"Deformable attention {list(value.shape)}, {queries} queries{detail}",
        lambda value, at, weights, *known: ops.ms_deform_attn(
            value, *known, at, weights, points=points
        ),
        lambda value, at, weights, *_: plain.ms_deform_attn(value, levels, at, weights, points),
        (value, locations, torch.rand(samples) / 8),
        (shapes, sizes.cumsum(0) - sizes),
    )


def deform_conv(*shape: int) -> Workload:
    def call(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, offset, mask, weight, bias: function(
            x, offset, weight, bias, padding=(1, 1), mask=mask
        )

    batch, channels, *size = shape
    offset = torch.randint(-32, 33, (batch, 18, *size)) / 8  # a peer adds these exactly in fp16
    return Workload(
        f"Modulated deformable conv 3x3 {list(shape)}",
        call(ops.deform_conv2d),
        call(torchvision.ops.deform_conv2d),
        (torch.randn(shape), offset, torch.rand(batch, 9, *size)),
        (torch.randn(channels, channels, 3, 3) / 48, torch.randn(channels)),
    )


def _boxes(count: int, sides: Tensor, height: int, width: int) -> Tensor:
    """Inside one image. Coordinates are whole, and so exact in fp16."""
    sides = sides.minimum(torch.tensor([width, height]))
    corners = (torch.rand(count, 2) * (torch.tensor([width, height]) - sides)).floor()
    return torch.cat([torch.zeros(count, 1), corners, corners + sides], 1)


def roi_align(channels: int, height: int, width: int, count: int, samples: int) -> Workload:
    """Boxes of 14 to 28 pixels of a map with a stride of 8. No samples means adaptive sampling."""
    boxes = _boxes(count, torch.randint(14 * 8, 28 * 8, (count, 2)), height * 8, width * 8)
    settings = 7, 1 / 8, samples, True
    return Workload(
        f"RoI align of {count} boxes on {[channels, height, width]}, sampling ratio {samples}",
        lambda *inputs: ops.roi_align(*inputs, *settings),
        lambda *inputs: torchvision.ops.roi_align(*inputs, *settings),
        (torch.randn(1, channels, height, width), boxes),
    )


def pyramid_roi_align(channels: int, height: int, width: int, count: int) -> Workload:
    """Four levels from a stride of 4. The boxes' sizes are even on a logarithmic scale."""
    sides = (2 ** (torch.rand(count, 1) * 4 + 5 + torch.rand(count, 2))).floor()
    levels = [torch.randn(1, channels, height >> i, width >> i) for i in range(4)]
    names, image = list("abcd"), (height * 4, width * 4)
    pooler = torchvision.ops.MultiScaleRoIAlign(names, 7, 2)
    scales = [1 / (4 << i) for i in range(4)]
    return Workload(
        f"Pyramid RoI align of {count} boxes from {[channels, height, width]}",
        lambda *inputs: ops.pyramid_roi_align(inputs[:4], inputs[4], 7, scales, 2, False),
        lambda *inputs: pooler(dict(zip(names, inputs, strict=False)), [inputs[4][:, 1:]], [image]),
        (*levels, _boxes(count, sides, *image)),
    )


def deform_roi_pool(channels: int, height: int, width: int, count: int) -> Workload:
    """`roi_align`'s boxes, kept four pixels from the edges."""
    sides = torch.randint(14 * 8, 28 * 8, (count, 2))
    boxes = _boxes(count, sides, height * 8 - 64, width * 8 - 64) + torch.tensor([0, *[32] * 4])
    return Workload(
        f"Deformable RoI pool of {count} boxes on {[channels, height, width]}",
        lambda *inputs: ops.deform_roi_pool(*inputs, 7, 1 / 8, 2),
        lambda *inputs: plain.deform_roi_pool(*inputs, 1 / 8),
        (torch.randn(1, channels, height, width), boxes, torch.rand(count, 2, 7, 7) * 2 - 1),
    )


def carafe(channels: int, height: int, width: int) -> Workload:
    masks = torch.randn(1, 25, 2 * height, 2 * width).softmax(1)
    return Workload(
        f"CARAFE 5x5 of {[channels, height, width]} to twice the size",
        lambda *inputs: ops.carafe(*inputs, 5, 1, 2),
        lambda *inputs: plain.carafe(*inputs, 5, 2),
        (torch.randn(1, channels, height, width), masks),
    )


def nms(count: int) -> Workload:
    """Ten boxes lie around each object. Coordinates are whole, and so exact in fp16."""
    corners = torch.randint(1000, (count // 10 + 1, 2))
    objects = torch.cat([corners, corners + torch.randint(30, 150, corners.shape)], 1)
    boxes = objects.repeat(10, 1)[:count] + torch.randint(-12, 13, (count, 4))
    return Workload(
        f"NMS of {count} boxes",
        lambda *inputs: ops.nms(*inputs, IOU_THRESHOLD),
        lambda *inputs: torchvision.ops.nms(*inputs, IOU_THRESHOLD),
        (boxes.float(), torch.randperm(count) / count),
    )


def multiclass_nms(count: int, classes: int, above: float) -> Workload:
    """A second stage's tail, where each class has its own boxes. No two scores tie."""
    boxes = nms(count * classes).inputs[0].view(count, classes, 4)
    scores = torch.randperm(count * classes).view(count, classes) / (count * classes)

    def ours(boxes: Tensor, scores: Tensor) -> Tensor:
        return ops.multiclass_nms(boxes, scores, IOU_THRESHOLD, 100, score_threshold=1 - above)[1]

    def peer(boxes: Tensor, scores: Tensor) -> Tensor:
        rows, labels = (scores > 1 - above).nonzero().T
        found = scores[rows, labels]
        order = torchvision.ops.batched_nms(boxes[rows, labels], found, labels, IOU_THRESHOLD)
        return found[order[:100]]

    name = f"Multi-class NMS of {count} x {classes} boxes, {above:.0%} above the threshold"
    return Workload(name, ours, peer, (boxes, scores))


def rotated_iou(rows: int, columns: int) -> Workload:
    spans, least = torch.tensor([1000, 1000, 120, 120, 3.14]), torch.tensor([0, 0, 30, 30, 0])
    inputs = tuple(torch.rand(count, 5) * spans + least for count in (rows, columns))
    return Workload(
        f"Rotated IoU of {rows} x {columns} boxes",
        ops.box_iou_rotated,
        plain.box_iou_rotated,
        inputs,
    )
