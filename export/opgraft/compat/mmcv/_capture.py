"""Lets mmcv's own modules be captured as our operators.

Its masked convolution branches on how many cells are active, which no graph can hold. So while a
model is captured, and only then, mmcv's autograd functions call our operators. The export is still
checked against mmcv's own code.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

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


def _deform_conv2d(ctx: Any, input: Tensor, offset: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _modulated_deform_conv2d(ctx, input, offset, None, weight, None, *rest[:3])


def _modulated_deform_conv2d(
    ctx: Any,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *rest: Any,
) -> Tensor:
    stride, padding, dilation = (*rest, *(1, 0, 1)[len(rest) :])[:3]
    return ops.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def _ms_deform_attn(ctx: Any, *inputs: Any) -> Tensor:
    return ops.ms_deform_attn(*inputs[:5])


class _Asserted(TorchFunctionMode):
    """Takes a tensor that is used as a condition to be true."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return True if func is Tensor.__bool__ else func(*args, **kwargs or {})


def _without_assertion(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The attention module's only such condition asserts on the levels, as our kernel does."""

    @functools.wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        with _Asserted():
            return forward(*args, **kwargs)

    return wrapped


_ATTENTION = "mmcv.ops.multi_scale_deform_attn"
_FORWARDS: dict[tuple[str, str], Any] = {
    ("mmcv.ops.tin_shift", "TINShiftFunction"): _tin_shift,
    ("mmcv.ops.masked_conv", "MaskedConv2dFunction"): _masked_conv2d,
    ("mmcv.ops.sync_bn", "SyncBatchNormFunction"): _sync_batch_norm,
    ("mmcv.ops.deform_conv", "DeformConv2dFunction"): _deform_conv2d,
    ("mmcv.ops.modulated_deform_conv", "ModulatedDeformConv2dFunction"): _modulated_deform_conv2d,
    (_ATTENTION, "MultiScaleDeformableAttnFunction"): _ms_deform_attn,
}


@contextmanager
def capturable() -> Iterator[None]:
    with ExitStack() as stack:
        for (module, name), forward in _FORWARDS.items():
            if function := getattr(sys.modules.get(module), name, None):
                stack.callback(setattr, function, "forward", vars(function)["forward"])
                function.forward = staticmethod(forward)
        if attention := getattr(sys.modules.get(_ATTENTION), "MultiScaleDeformableAttention", None):
            stack.callback(setattr, attention, "forward", attention.forward)
            attention.forward = _without_assertion(attention.forward)
        yield
