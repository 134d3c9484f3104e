from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops


class BatchNorm(nn.Module):
    """Batch norm for any rank from 2, with an optional fused residual and activation.

    Its state is that of `torch.nn.BatchNorm2d`, whose checkpoints it loads. With
    `mode="per_activation"`, `num_features` is the shape of one sample.
    """

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int | Sequence[int],
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        mode: str = "spatial",
        activation: str | None = None,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.mode, self.activation = mode, activation
        shape = tuple(num_features) if isinstance(num_features, Sequence) else (num_features,)

        def full(value: float) -> Tensor:
            return torch.full(shape, value, device=device, dtype=dtype)

        self.register_parameter("weight", nn.Parameter(full(1.0)) if affine else None)
        self.register_parameter("bias", nn.Parameter(full(0.0)) if affine else None)
        count = torch.zeros((), dtype=torch.long, device=device)
        buffers = {
            "running_mean": full(0.0),
            "running_var": full(1.0),
            "num_batches_tracked": count,
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.batch_norm(
            input,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training,
            self.momentum,
            self.eps,
            mode=self.mode,
            residual=residual,
            activation=self.activation,
        )
