"""Focal losses. mmcv's Python applies the reduction and the incoming gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._outputs import fill
from ._tensors import expect_shape, widened

_SMALLEST_PROBABILITY = torch.finfo(torch.float32).tiny


def _row_weights(scores: Tensor, target: Tensor, weight: Tensor, largest: int) -> Tensor:
    """Checks the targets and gives each row's class weight, which is 1 for a row with no class."""
    expect_shape("input", scores, "N", "C")
    rows, classes = scores.shape
    expect_shape("target", target, rows)
    if rows and (found := int(target.max())) > largest:
        raise IndexError(
            f"expected targets of at most {largest} for {classes} classes, got {found}"
        )
    if weight.numel() == 0:
        return scores.new_ones(rows)
    expect_shape("weight", weight, classes)
    return F.pad(weight.detach().to(scores.dtype), (1, 1), value=1)[target.clamp(min=-1) + 1]


def _sigmoid_terms(
    input: Tensor, target: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the logit of the wrong answer, each element's factor, and where the targets are."""
    logits = widened("input", input)
    classes = logits.shape[-1]
    weights = _row_weights(logits, target, weight, classes)[:, None]
    positive = target[:, None] == torch.arange(classes, device=target.device)
    factor = torch.where(positive, alpha * weights, (1 - alpha) * weights)
    return torch.where(positive, -logits, logits), factor, positive


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """A target of C, or a negative one, is background."""
    wrong, factor, _ = _sigmoid_terms(input, target, weight, alpha)
    fill("output", output, wrong.sigmoid().pow_(gamma).mul_(F.softplus(wrong)).mul_(factor))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    wrong, factor, positive = _sigmoid_terms(input, target, weight, alpha)
    error = wrong.sigmoid()
    # The clamp keeps an infinite logit from giving zero times infinity.
    entropy = F.softplus(wrong).clamp_(max=torch.finfo(wrong.dtype).max)
    slope = entropy.mul_(wrong.neg_().sigmoid_()).mul_(gamma).add_(error)
    slope.mul_(error.pow_(gamma)).mul_(factor)
    fill("grad_input", grad_input, torch.where(positive, -slope, slope))


def _softmax_terms(
    softmax: Tensor, target: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the probability of each row's target, its logarithm, and the row's factor."""
    weights = _row_weights(softmax, target, weight, softmax.shape[-1] - 1)
    right = softmax.gather(1, target.clamp(min=0)[:, None])[:, 0]
    return right, right.clamp(min=_SMALLEST_PROBABILITY).log(), alpha * weights * (target >= 0)


def softmax_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """`input` holds probabilities. A row with a negative target is ignored."""
    right, log, factor = _softmax_terms(widened("input", input), target, weight, alpha)
    fill("output", output, -factor * (1 - right) ** gamma * log)


def softmax_focal_loss_backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    buff: Tensor,
    grad_input: Tensor,
    gamma: float,
    alpha: float,
) -> None:
    """Gives the gradient by the logits, although `input` holds probabilities."""
    softmax = widened("input", input)
    right, log, factor = _softmax_terms(softmax, target, weight, alpha)
    error = 1 - right
    # The limit of p log(p) / (1 - p) at p = 1 is -1.
    ratio = torch.where(error == 0, -1, right * log / error)
    slope = factor * error**gamma * (gamma * ratio - 1)
    positive = target[:, None] == torch.arange(softmax.shape[1], device=target.device)
    fill("buff", buff, slope)
    fill("grad_input", grad_input, slope[:, None] * (positive.to(softmax.dtype) - softmax))


FUNCTIONS = [
    sigmoid_focal_loss_forward,
    sigmoid_focal_loss_backward,
    softmax_focal_loss_forward,
    softmax_focal_loss_backward,
]
