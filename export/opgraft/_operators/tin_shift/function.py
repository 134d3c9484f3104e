from typing import Any

from torch import Tensor

from ..._torch.binding import define
from ..._torch.fx import fx_leaf


def _backward(saved: Any, grad: Tensor) -> list[Tensor]:
    return [_tin_shift(grad, -saved.shift)]


_tin_shift = define(__name__, "tin_shift", _backward, saves=["shift"])


@fx_leaf
def tin_shift(input: Tensor, shift: Tensor) -> Tensor:
    """Moves groups of channels along time, filling with zeros.

    `input` is [N, T, C, HW]. `shift` is [N, G], int32 or int64, where G divides C. A positive shift
    moves content to later frames.
    """
    output: Tensor = _tin_shift(input, shift)
    return output
