"""mmcv's compiled functions fill tensors that they are given."""

from torch import Tensor


def fill(name: str, target: Tensor, value: Tensor) -> None:
    if target.shape != value.shape:
        raise ValueError(f"expected {name} of shape {list(value.shape)}, got {list(target.shape)}")
    target.copy_(value)
