"""mmcv's compiled functions, with its argument order and keywords."""

from torch import Tensor

from ...compat.mmcv._outputs import fill
from . import function


def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    largest, places = function.pool(
        input.detach(), rois.detach(), pooled_height, pooled_width, spatial_scale
    )
    fill("output", output, largest)
    fill("argmax", argmax, places)


def roi_pool_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    found = function.gradient(grad_output.detach(), rois.detach(), argmax, grad_input.shape)
    fill("grad_input", grad_input, found)


FUNCTIONS = [roi_pool_forward, roi_pool_backward]
