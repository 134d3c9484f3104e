from typing import Any

from torch import Tensor

from ..._torch.arguments import as_reals
from ..._torch.binding import define
from ..._torch.fx import fx_leaf


def _backward(saved: Any, grad: Tensor) -> Any:
    return _gradients(saved.input, saved.offset, saved.gate, grad, channels=saved.channels)


_gradients = define(__name__, "temporal_interlace_backward")
_interlace = define(__name__, "temporal_interlace", _backward, saves=["input", "offset", "gate"])


@fx_leaf
def temporal_interlace(
    input: Tensor, offset: Tensor, gate: Tensor, *, channels: int | None = None
) -> Tensor:
    """Shifts groups of channels along time by fractional offsets, and gates each frame.

    `input` is [N, T, C, HW], `offset` is [N, G] and `gate` is [N, T, G]. With `channels`, the G
    groups cover only that many leading channels, and the rest pass through.
    """
    if channels is not None and channels < 1:
        raise ValueError(f"temporal_interlace: expected channels to be positive, got {channels}")
    output: Tensor = _interlace(input, *as_reals(input, offset, gate), channels=channels or 0)
    return output
