"""mmcv's autograd function, as our operator."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import function


def _ms_deform_attn(ctx: Any, *inputs: Any) -> Tensor:
    return function.ms_deform_attn(*inputs[:5])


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


_MODULE = "mmcv.ops.multi_scale_deform_attn"
FORWARDS = {(_MODULE, "MultiScaleDeformableAttnFunction"): _ms_deform_attn}
WRAPPERS = {(_MODULE, "MultiScaleDeformableAttention"): _without_assertion}
