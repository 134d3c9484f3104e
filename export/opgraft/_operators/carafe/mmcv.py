"""mmcv's compiled functions, with its argument order and keywords.

Arguments whose names start with r are scratch for mmcv's own kernels.
"""

from torch import Tensor

from ...compat.mmcv._outputs import fill
from . import function


def carafe_naive_forward(
    features: Tensor,
    masks: Tensor,
    output: Tensor,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
) -> None:
    fill("output", output, function.carafe(features, masks, kernel_size, group_size, scale_factor))


def carafe_naive_backward(
    top_grad: Tensor,
    features: Tensor,
    masks: Tensor,
    bottom_grad: Tensor,
    mask_grad: Tensor,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
) -> None:
    attrs = {"kernel_size": kernel_size, "groups": group_size, "scale_factor": scale_factor}
    found = function.gradients(features, masks.to(features.dtype), top_grad, 1, **attrs)
    fill("bottom_grad", bottom_grad, found[0])
    fill("mask_grad", mask_grad, found[1])


def carafe_forward(
    features: Tensor,
    masks: Tensor,
    rfeatures: Tensor,
    routput: Tensor,
    rmasks: Tensor,
    output: Tensor,
    **settings: int,
) -> None:
    """The backward function is given only `rfeatures`, so that has to keep the features."""
    carafe_naive_forward(features, masks, output, **settings)
    fill("rfeatures", rfeatures, features)


def carafe_backward(
    top_grad: Tensor, rfeatures: Tensor, masks: Tensor, *buffers: Tensor, **settings: int
) -> None:
    """The buffers are four of scratch, and then the two gradients."""
    carafe_naive_backward(top_grad, rfeatures, masks, buffers[4], buffers[5], **settings)


FUNCTIONS = [carafe_forward, carafe_backward, carafe_naive_forward, carafe_naive_backward]
