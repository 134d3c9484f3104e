from torch import Tensor, nn

from .. import ops


class TINShift(nn.Module):
    """`ops.tin_shift` as a module. It has no parameters.

    Example:
        >>> nn.TINShift()(torch.ones(1, 3, 1, 1), torch.tensor([[-1]])).flatten()
        tensor([1., 1., 0.])
    """

    def forward(self, input: Tensor, shift: Tensor) -> Tensor:
        return ops.tin_shift(input, shift)


class TemporalInterlace(nn.Module):
    """`ops.temporal_interlace` as a module. It has no parameters.

    Args:
        channels: How many leading channels are interlaced. By default all of them are.

    Example:
        >>> clip, offset, gate = torch.randn(1, 8, 16, 49), torch.randn(1, 4), torch.rand(1, 8, 4)
        >>> nn.TemporalInterlace(channels=4)(clip, offset, gate).shape
        torch.Size([1, 8, 16, 49])
    """

    def __init__(self, channels: int | None = None) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, input: Tensor, offset: Tensor, gate: Tensor) -> Tensor:
        return ops.temporal_interlace(input, offset, gate, channels=self.channels)

    def extra_repr(self) -> str:
        return f"channels={self.channels}"
