from typing import Any

from torch import Tensor

from ..._torch.arguments import in_layout_of, runs_channels_last
from ..._torch.binding import define
from ..._torch.fx import fx_leaf


def gradients(
    features: Tensor, masks: Tensor, grad: Tensor, axis: int, **attrs: int
) -> tuple[Tensor, Tensor]:
    """`axis` is that of the channels, and `attrs` are the operator's others."""
    given = features.movedim(axis, 3), masks, grad.movedim(axis, 3)
    grad_features, grad_masks = _gradients(*given, channels_last=1, **attrs)
    return grad_features.movedim(3, axis), grad_masks


def _backward(saved: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    attrs = {name: getattr(saved, name) for name in ("kernel_size", "groups", "scale_factor")}
    return gradients(saved.features, saved.masks, grad, 3 if saved.channels_last else 1, **attrs)


_gradients = define(__name__, "carafe_backward")
_reassemble = define(__name__, "carafe", _backward, saves=["features", "masks"])


@fx_leaf
def carafe(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    """Enlarges features with separate weights for each output pixel. The signature is mmcv's.

    Args:
        features: [N, C, H, W].
        masks: [N, group_size * kernel_size ** 2, H * scale_factor, W * scale_factor]. It holds each
            output pixel's weights for the input pixels around it, and is converted to the features'
            dtype.
        kernel_size: The side of the square of input pixels that an output pixel reads.
        group_size: The number of groups of channels, each of which has its own weights.
        scale_factor: How many times higher and wider the result is.

    Returns:
        [N, C, H * scale_factor, W * scale_factor].

    Example:
        >>> masks = torch.randn(1, 25, 12, 16).softmax(1)
        >>> ops.carafe(torch.randn(1, 4, 6, 8), masks, 5, 1, 2).shape
        torch.Size([1, 4, 12, 16])
    """
    last = features.dim() == 4 and runs_channels_last(features)
    output = _reassemble(
        features.movedim(1, -1) if last else features,
        masks.to(features.dtype) if masks.is_floating_point() else masks,
        kernel_size=kernel_size,
        groups=group_size,
        scale_factor=scale_factor,
        channels_last=int(last),
    )
    return in_layout_of(features, output, last)
