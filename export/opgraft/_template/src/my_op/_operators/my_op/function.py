"""The PyTorch function, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from opgraft import extension


def _backward(saved: Any, grad: Tensor) -> list[Tensor]:
    """The gradients of the inputs, in order. Without this, the reference is differentiated."""
    opening = torch.sigmoid(saved.sharpness * saved.gate)
    return [grad * opening, grad * saved.input * saved.sharpness * opening * (1 - opening)]


_forward = extension.define(__name__, "my_op", _backward, saves=["input", "gate"])


@extension.fx_leaf
def my_op(input: Tensor, gate: Tensor, sharpness: float = 1.0) -> Tensor:
    """`input * sigmoid(sharpness * gate)`, for two tensors of one shape and dtype."""
    return _forward(input, gate, sharpness=sharpness)
