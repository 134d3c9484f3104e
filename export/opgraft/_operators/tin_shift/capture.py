"""mmcv's autograd function, as our operator."""

from typing import Any

from torch import Tensor

from . import function


def _tin_shift(ctx: Any, input: Tensor, shift: Tensor) -> Tensor:
    return function.tin_shift(input, shift)


FORWARDS = {("mmcv.ops.tin_shift", "TINShiftFunction"): _tin_shift}
