from typing import Any

import torch
from torch import Tensor

from ._arguments import as_reals, in_layout_of, runs_channels_last, wide
from ._binding import define

ACTIVATIONS = {None: 0, "relu": 1, "relu6": 2, "silu": 3}
MODES = ("spatial", "per_activation")
_PARAMETERS = ["mean", "var", "weight", "bias"]


def _backward(saved: Any, grad: Tensor) -> list[Tensor | None]:
    x = saved.input.to(wide(grad.dtype))
    shape = list(saved.mean.shape)
    if not (saved.per_activation or saved.channels_last):
        shape += [1] * (x.dim() - 2)
    mean, var, weight, bias = (
        fill if (value := getattr(saved, name)) is None else value.to(x.dtype).view(shape)
        for name, fill in zip(_PARAMETERS, (0.0, 1.0, 1.0, 0.0), strict=True)
    )
    invstd = (var + saved.eps) ** -0.5
    normalised = (x - mean) * invstd
    grad = grad.to(x.dtype)
    if saved.activation:
        z = normalised * weight + bias + getattr(saved, "residual", 0)
        if saved.activation == ACTIVATIONS["silu"]:
            gate = torch.sigmoid(z)
            grad = grad * gate * (1 + z * (1 - gate))
        else:
            top = 6 if saved.activation == ACTIVATIONS["relu6"] else torch.inf
            grad = torch.where((z <= 0) | (z >= top), 0, grad)
    grad_bias, grad_weight = grad.sum_to_size(shape), (grad * normalised).sum_to_size(shape)
    scale = weight * invstd
    parameters = [-grad_bias * scale, -0.5 * grad_weight * scale * invstd, grad_weight, grad_bias]
    data = [grad * scale, grad] if hasattr(saved, "residual") else [grad * scale]
    return [*data, *(each.reshape(saved.mean.shape) for each in parameters)]


_batch_norm = define("batch_norm", _backward, saves=["input", *_PARAMETERS])
_batch_norm_add = define("batch_norm_add", _backward, saves=["input", "residual", *_PARAMETERS])


def _plain(parameter: Tensor | None, input: Tensor, per_activation: bool, last: bool) -> Any:
    """Drops the unit axes of MIOpen's parameter shapes, and follows the data's layout."""
    if parameter is None:
        return None
    if parameter.dim() == input.dim() and parameter.shape[0] == 1:
        parameter = (
            parameter[0]
            if per_activation
            else parameter[0].squeeze(list(range(1, input.dim() - 1)))
        )
    return parameter.movedim(0, -1) if last and per_activation else parameter


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    mode: str = "spatial",
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`activation(batch_norm(input) + residual)` in one pass."""
    if training:
        raise NotImplementedError("batch_norm: only inference is supported; pass training=False")
    if mode not in MODES:
        raise ValueError(f"batch_norm: expected mode to be one of {MODES}, got {mode!r}")
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"batch_norm: expected activation to be one of {tuple(ACTIVATIONS)}, got {activation!r}"
        )
    if (running_mean is None) != (running_var is None):
        raise ValueError("batch_norm: expected both running_mean and running_var, or neither")
    per_activation = mode == "per_activation"
    if running_mean is None:
        axes = [0] if per_activation else [0, *range(2, input.dim())]
        running_var, running_mean = torch.var_mean(input.to(wide(input.dtype)), axes, correction=0)
    last = runs_channels_last(input)
    parameters = [
        _plain(parameter, input, per_activation, last)
        for parameter in as_reals(input, running_mean, running_var, weight, bias)
    ]
    attrs = (eps, int(per_activation), int(last), ACTIVATIONS[activation])
    data = input.movedim(1, -1) if last else input
    if residual is None:
        output = _batch_norm(data, *parameters, *attrs)
    else:
        output = _batch_norm_add(
            data, residual.movedim(1, -1) if last else residual, *parameters, *attrs
        )
    return in_layout_of(input, output, last)
