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

    Args:
        input: [N, T, C, H * W].
        offset: [N, G], in frames. A positive offset moves a group's content to later frames.
        gate: [N, T, G], by which each frame of each group is multiplied.
        channels: How many leading channels the G groups cover. The rest are copied. By default the
            groups cover all of them.

    Returns:
        A tensor like `input`.

    Example:
        >>> clip = torch.tensor([2.0, 4.0, 8.0]).view(1, 3, 1, 1)
        >>> ops.temporal_interlace(clip, torch.tensor([[0.5]]), torch.ones(1, 3, 1)).flatten()
        tensor([1., 3., 6.])
    """
    if channels is not None and channels < 1:
        raise ValueError(f"temporal_interlace: expected channels to be positive, got {channels}")
    output: Tensor = _interlace(input, *as_reals(input, offset, gate), channels=channels or 0)
    return output
