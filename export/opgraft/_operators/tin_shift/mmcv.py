"""mmcv's compiled functions, with its argument order and keywords."""

from torch import Tensor

from ...compat.mmcv._outputs import fill
from . import function


def tin_shift_forward(input: Tensor, shift: Tensor, output: Tensor) -> None:
    fill("output", output, function.tin_shift(input, shift))


def tin_shift_backward(grad_output: Tensor, shift: Tensor, grad_input: Tensor) -> None:
    fill("grad_input", grad_input, function.tin_shift(grad_output, -shift))


FUNCTIONS = [tin_shift_forward, tin_shift_backward]
