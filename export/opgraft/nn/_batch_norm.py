from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from ..ops._batch_norm import across_ranks
from ..ops._norm_ranks import STATS_MODES, Ranks
from ..ops._norm_stages import ACTIVATIONS, MODES


def _require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"expected {name} to be one of {choices}, got {value!r}")


# Not torch's _BatchNorm, or torch's own converter would replace it and drop the activation.
class BatchNorm(_NormBase):
    """Batch norm for any rank from 2, with an optional fused residual and activation.

    Its arguments and state are those of `torch.nn.BatchNorm2d`. With `mode="per_activation"`,
    `num_features` is the shape of one sample.
    """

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
        _require_choice("mode", mode, MODES)
        _require_choice("activation", activation, tuple(ACTIVATIONS))
        shape: Any = num_features
        super().__init__(shape, eps, momentum, affine, track_running_stats, device, dtype)
        self.mode, self.activation = mode, activation

    def _ranks(self) -> Ranks | None:
        return None

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        counter = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum: float | Tensor | None = self.momentum
        if momentum is None and counter is not None:
            momentum = 1 / (counter + 1).double()  # a tensor, so that the host reads nothing
        use_running = self.track_running_stats or not self.training
        output = across_ranks(
            self._ranks() if self.training else None,
            input,
            self.running_mean if use_running else None,
            self.running_var if use_running else None,
            self.weight,
            self.bias,
            self.training,
            momentum,
            self.eps,
            self.mode,
            residual,
            self.activation,
        )
        if counter is not None:
            counter.add_(1)
        return output

    def extra_repr(self) -> str:
        plain = super().extra_repr()  # type: ignore[no-untyped-call]
        return f"{plain}, mode={self.mode!r}, activation={self.activation!r}"


# Also torch's _BatchNorm, so that code which freezes norms still finds it after a conversion.
class SyncBatchNorm(BatchNorm, _BatchNorm):  # type: ignore[misc, unused-ignore]
    """`BatchNorm` whose training statistics are those of the whole process group.

    Ranks are weighted by their number of elements. mmcv's `stats_mode="N"` weights them by their
    number of samples, and `"default"` weights all that have data alike.
    """

    def __init__(
        self,
        num_features: int | Sequence[int],
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        stats_mode: str | None = None,
        mode: str = "spatial",
        activation: str | None = None,
    ) -> None:
        _require_choice("stats_mode", stats_mode, STATS_MODES)
        settings = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*settings, mode=mode, activation=activation)
        self.process_group, self.stats_mode = process_group, stats_mode

    def _ranks(self) -> Ranks | None:
        return Ranks.of(self.process_group, self.stats_mode)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, stats_mode={self.stats_mode!r}"
