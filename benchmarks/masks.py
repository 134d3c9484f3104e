"""Whole-picture masks from prototypes, beside the same steps in plain PyTorch."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from opgraft import ops

from . import gpu
from .report import Row, Target
from .timing import Rivals, on_cpu

_PEER, _NAME = (
    "plain PyTorch",
    "Masks of {} objects from {} prototypes, at {}x{}".format(*gpu.MASKS),
)
_PIXELS_IN_A_CELL = 12  # as with YOLO at 640, for a frame of 1080p
TOLERANCE = 1e-2  # relative L2, so one pixel in 10,000 may fall the other way


def plain_masks(
    prototypes: Tensor, coefficients: Tensor, boxes: Tensor, frame: list[int]
) -> Tensor:
    logits = (coefficients @ prototypes.flatten(1)).unflatten(1, prototypes.shape[1:])
    masks = torch.nn.functional.interpolate(logits[None], frame, mode="bilinear")[0] > 0
    rows, columns = (torch.arange(side, device=boxes.device) for side in frame)
    x1, y1, x2, y2 = boxes[:, :, None].unbind(1)
    masks &= ((rows >= y1) & (rows < y2))[:, :, None]
    masks &= ((columns >= x1) & (columns < x2))[:, None]
    return masks


def _rivals(device: str) -> Rivals:
    """Each side of a box is from a twentieth to a half of the frame's."""
    objects, prototypes, *frame = gpu.MASKS
    cells = [side // _PIXELS_IN_A_CELL for side in frame]
    sides = 0.05 + 0.45 * torch.rand(objects, 2)
    corners = (1 - sides) * torch.rand(objects, 2)
    boxes = torch.cat([corners, corners + sides], 1) * torch.tensor(frame[::-1] * 2)
    made = torch.randn(prototypes, *cells), torch.randn(objects, prototypes), boxes
    inputs = [each.to(device) for each in made]
    return {
        "ours": partial(ops.assemble_masks, *inputs, frame),
        _PEER: partial(plain_masks, *inputs, frame),
    }


def masks_on_cpu() -> Iterator[Row]:
    yield Row(_NAME, on_cpu(_rivals("cpu"), TOLERANCE), [Target(_PEER, at_least=5)])


def masks_on_gpu() -> Iterator[Row]:
    timings = gpu.on_gpu(_rivals("cuda"), TOLERANCE, graphs=False)
    yield Row(_NAME, timings, [Target(_PEER, at_least=5)])
