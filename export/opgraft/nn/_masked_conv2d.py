from torch import Tensor, nn

from .. import ops
from ..ops._masked_conv2d import conv_pads


class MaskedConv2d(nn.Conv2d):
    """A `Conv2d` that, given a mask [N or 1, Ho, Wo], computes only the outputs where it is > 0."""

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return super().forward(input)
        padding = self.padding
        if self.padding_mode != "zeros":
            top, left, bottom, right = conv_pads(
                padding, self.weight, list(self.stride), list(self.dilation)
            )
            input = nn.functional.pad(input, [left, right, top, bottom], mode=self.padding_mode)
            padding = (0, 0)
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
