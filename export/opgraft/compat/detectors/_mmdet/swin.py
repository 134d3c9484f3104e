"""Swin finds its batch size by a division in Python, which would fix a dynamic one."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from mmdet.models.backbones.swin import ShiftWindowMSA
from torch import Tensor


def _joined(side: int, windows: Tensor, height: int, width: int) -> Tensor:
    channels = windows.shape[-1]
    rows = windows.reshape(-1, width // side, side, side, channels).transpose(1, 2)
    return rows.reshape(-1, height, width, channels)


@contextmanager
def windows_of_any_batch(detector: Any) -> Iterator[None]:
    """It changes nothing outside a capture, so the export is checked against mmdet's own code."""
    with ExitStack() as stack:
        for module in detector.modules() if torch.compiler.is_exporting() else ():
            if type(module) is ShiftWindowMSA:
                join = functools.partial(_joined, module.window_size)
                stack.enter_context(mock.patch.object(module, "window_reverse", join))
        yield
