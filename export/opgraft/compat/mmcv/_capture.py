"""Lets mmcv's own modules be captured as our operators.

Its masked convolution branches on how many cells are active, which no graph can hold. So while a
model is captured, and only then, mmcv's autograd functions call our operators. The export is still
checked against mmcv's own code.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ... import ops


def _tin_shift(ctx: Any, input: Tensor, shift: Tensor) -> Tensor:
    return ops.tin_shift(input, shift)


def _masked_conv2d(
    ctx: Any,
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    return ops.masked_conv2d(features, mask, weight, bias, stride=stride, padding=padding)


def _sync_batch_norm(ctx: Any, input: Tensor, *rest: Any) -> Tensor:
    """In eval mode only a norm that tracks no statistics gets here."""
    _, _, weight, bias, _, eps, *_ = rest
    return ops.batch_norm(input, None, None, weight, bias, eps=eps)


_FORWARDS: dict[tuple[str, str], Any] = {
    ("mmcv.ops.tin_shift", "TINShiftFunction"): _tin_shift,
    ("mmcv.ops.masked_conv", "MaskedConv2dFunction"): _masked_conv2d,
    ("mmcv.ops.sync_bn", "SyncBatchNormFunction"): _sync_batch_norm,
}


@contextmanager
def capturable() -> Iterator[None]:
    with ExitStack() as stack:
        for (module, name), forward in _FORWARDS.items():
            if function := getattr(sys.modules.get(module), name, None):
                stack.callback(setattr, function, "forward", vars(function)["forward"])
                function.forward = staticmethod(forward)
        yield
