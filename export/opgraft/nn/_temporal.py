from torch import Tensor, nn

from .. import ops


class TINShift(nn.Module):
    """`ops.tin_shift` as a module. It has no parameters."""

    def forward(self, input: Tensor, shift: Tensor) -> Tensor:
        return ops.tin_shift(input, shift)


class TemporalInterlace(nn.Module):
    """`ops.temporal_interlace` as a module. It has no parameters."""

    def __init__(self, channels: int | None = None) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, input: Tensor, offset: Tensor, gate: Tensor) -> Tensor:
        return ops.temporal_interlace(input, offset, gate, channels=self.channels)

    def extra_repr(self) -> str:
        return f"channels={self.channels}"
