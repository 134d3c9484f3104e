"""Only mmcv's Python calls these, and it connects them to autograd itself."""

from collections.abc import Sequence

from torch import Tensor

from ..._torch.arguments import as_reals, runs_channels_last, warn_of_atomics
from ..._torch.binding import define

_pool = define(__name__, "roi_pool")
_gradient = define(__name__, "roi_pool_backward")


def pool(
    input: Tensor, boxes: Tensor, height: int, width: int, spatial_scale: float
) -> tuple[Tensor, Tensor]:
    """Gives the largest pixel of each bin and its number, both as [K, C, height, width]."""
    last = input.dim() == 4 and runs_channels_last(input)
    output, argmax = _pool(
        input.movedim(1, -1) if last else input,
        *as_reals(input, boxes),
        output_height=height,
        output_width=width,
        spatial_scale=spatial_scale,
        channels_last=int(last),
    )
    return output.movedim(-1, 1) if last else output, argmax


def gradient(grad: Tensor, boxes: Tensor, argmax: Tensor, shape: Sequence[int]) -> Tensor:
    """That of an input of this shape, in the wide type."""
    warn_of_atomics("roi_pool", grad)
    like = grad.new_empty(shape[0], 0, *shape[2:])
    found: Tensor = _gradient(grad, *as_reals(grad, boxes), argmax, like)
    return found
