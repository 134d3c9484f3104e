from typing import Any

from torch import Tensor

from ..._torch.arguments import as_reals, in_layout_of, runs_channels_last, warn_of_atomics
from ..._torch.binding import define
from ..._torch.fx import fx_leaf


def gradient(grad: Tensor, boxes: Tensor, axis: int, spatial_scale: float, points: int) -> Tensor:
    """That of the features, in the wide type. `axis` is that of the channels."""
    warn_of_atomics("rotated_feature_align", grad)
    attrs = {"spatial_scale": spatial_scale, "points": points, "channels_last": 1}
    found: Tensor = _gradient(grad.movedim(axis, 3), *as_reals(grad, boxes), **attrs)
    return found.movedim(3, axis)


def _backward(saved: Any, grad: Tensor) -> list[Tensor]:
    axis = 3 if saved.channels_last else 1
    return [gradient(grad, saved.boxes, axis, saved.spatial_scale, saved.points)]


_gradient = define(__name__, "rotated_feature_align_backward")
_refine = define(__name__, "rotated_feature_align", _backward, saves=["boxes"])


@fx_leaf
def rotated_feature_align(
    features: Tensor, best_rbboxes: Tensor, spatial_scale: float = 1 / 8, points: int = 1
) -> Tensor:
    """Adds to each pixel of a feature map the samples of that pixel's box. The signature is mmcv's.

    Args:
        features: [N, C, H, W].
        best_rbboxes: [N, H, W, 5], which gets no gradient. A box is read as (centre y, centre x,
            width, height, radians), as in mmcv's kernel, on which R3Det's checkpoints depend.
        spatial_scale: What turns the boxes' pixels into those of `features`.
        points: 1 samples a box's centre, and 5 samples its corners too.

    Returns:
        A tensor like `features`.

    Example:
        >>> ops.rotated_feature_align(torch.ones(1, 1, 1, 2), torch.zeros(1, 1, 2, 5))
        tensor([[[[2., 2.]]]])
    """
    last = features.dim() == 4 and runs_channels_last(features)
    output = _refine(
        features.movedim(1, -1) if last else features,
        *as_reals(features, best_rbboxes),
        spatial_scale=spatial_scale,
        points=points,
        channels_last=int(last),
    )
    return in_layout_of(features, output, last)
