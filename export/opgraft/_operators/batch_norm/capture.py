"""mmcv's autograd function, as our operator."""

from typing import Any

from torch import Tensor

from . import function


def _sync_batch_norm(ctx: Any, input: Tensor, *rest: Any) -> Tensor:
    """In eval mode only a norm that tracks no statistics gets here."""
    _, _, weight, bias, _, eps, *_ = rest
    return function.batch_norm(input, None, None, weight, bias, eps=eps)


FORWARDS = {("mmcv.ops.sync_bn", "SyncBatchNormFunction"): _sync_batch_norm}
