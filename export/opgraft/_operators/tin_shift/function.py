from typing import Any

from torch import Tensor

from ..._torch.binding import define
from ..._torch.fx import fx_leaf


def _backward(saved: Any, grad: Tensor) -> list[Tensor]:
    return [_tin_shift(grad, -saved.shift)]


_tin_shift = define(__name__, "tin_shift", _backward, saves=["shift"])


@fx_leaf
def tin_shift(input: Tensor, shift: Tensor) -> Tensor:
    """Moves groups of channels along time, and fills the gaps with zeros.

    Args:
        input: [N, T, C, H * W].
        shift: [N, G] as int32 or int64, where G divides C. A positive shift moves a group's content
            to later frames.

    Returns:
        A tensor like `input`.

    Example:
        >>> clip = torch.tensor([1.0, 2.0, 3.0]).view(1, 3, 1, 1)
        >>> ops.tin_shift(clip, torch.tensor([[1]])).flatten()
        tensor([0., 1., 2.])
    """
    output: Tensor = _tin_shift(input, shift)
    return output
