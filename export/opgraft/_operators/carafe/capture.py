"""mmcv's autograd functions, as our operator."""

from typing import Any

from torch import Tensor

from . import function


def _carafe(ctx: Any, *given: Any) -> Tensor:
    return function.carafe(*given)


FORWARDS = {
    ("mmcv.ops.carafe", "CARAFEFunction"): _carafe,
    ("mmcv.ops.carafe", "CARAFENaiveFunction"): _carafe,
}
