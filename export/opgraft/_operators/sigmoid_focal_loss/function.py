from typing import Any

from torch import Tensor

from ..._torch.arguments import as_reals
from ..._torch.binding import define
from ..._torch.fx import fx_leaf


def _backward(saved: Any, grad: Tensor) -> list[Tensor]:
    inputs = saved.input, saved.target, saved.weight, grad
    return [gradient(*inputs, gamma=saved.gamma, alpha=saved.alpha)]


gradient = define(__name__, "sigmoid_focal_loss_backward")
_loss = define(__name__, "sigmoid_focal_loss", _backward, saves=["input", "target", "weight"])


@fx_leaf
def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """RetinaNet's loss for [N, C] logits and [N] class numbers. The signature is mmcv's.

    A target of C, or a negative one, is the background. `weight` is [C], scales the rows of each
    class, and gets no gradient. `reduction` is "none" for [N, C] losses, "sum", or "mean", which
    divides the sum by N. The result is float32 for 16-bit logits. It cannot be exported.

        loss = sigmoid_focal_loss(torch.randn(3, 80), torch.tensor([17, 80, 0]))
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(
            f"sigmoid_focal_loss: expected reduction to be none, sum or mean, got {reduction!r}"
        )
    loss: Tensor = _loss(input, target, *as_reals(input, weight), gamma=gamma, alpha=alpha)
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / input.shape[0]
