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
    """Computes RetinaNet's loss. The signature is mmcv's, and it cannot be exported.

    Args:
        input: [N, C] logits.
        target: [N] class numbers. A target of C, or a negative one, is the background.
        gamma: How strongly easy examples are discounted.
        alpha: The weight of a target's own column. The other columns have `1 - alpha`.
        weight: [C], which scales the rows of each class, and gets no gradient.
        reduction: "none" for [N, C] losses, "sum", or "mean", which divides the sum by N.

    Returns:
        The loss, which is float32 for 16-bit logits.

    Example:
        >>> ops.sigmoid_focal_loss(torch.zeros(1, 2), torch.tensor([0]), reduction="none")
        tensor([[0.0433, 0.1300]])
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(
            f"sigmoid_focal_loss: expected reduction to be none, sum or mean, got {reduction!r}"
        )
    loss: Tensor = _loss(input, target, *as_reals(input, weight), gamma=gamma, alpha=alpha)
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / input.shape[0]
