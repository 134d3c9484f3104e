from torch import Tensor, nn

from .. import ops


class MaskedConv2d(nn.Conv2d):
    """A `Conv2d` that, given a mask [N or 1, Ho, Wo], computes only the outputs where it is > 0."""

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return super().forward(input)
        padding = self.padding
        if self.padding_mode != "zeros":
            pads = self._reversed_padding_repeated_twice
            input, padding = nn.functional.pad(input, pads, mode=self.padding_mode), (0, 0)
        return ops.masked_conv2d(
            input,
            mask,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=padding,
            dilation=self.dilation,
            groups=self.groups,
        )
