"""The operator in plain PyTorch.

The tests compare every kernel with it. An export also traces it into the node's body, which is what
a runtime runs where this extension is not installed. So it must use tensor operators alone.
"""

import torch
from torch import Tensor


def my_op(input: Tensor, gate: Tensor, *, sharpness: float) -> Tensor:
    return input * torch.sigmoid(sharpness * gate)
