from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opgraft import extension

_SAVED = ["depth", "feat", "ranks_depth", "ranks_feat", "ranks_bev"]


def _backward(saved: Any, grad: Tensor) -> Sequence[Tensor]:
    extension.warn_of_atomics("bev_pool", grad)
    return _gradients(*(getattr(saved, name) for name in _SAVED), grad, grid=saved.grid)


_gradients = extension.define(__name__, "bev_pool_backward")
_pool = extension.define(__name__, "bev_pool", _backward, saves=_SAVED)


@extension.fx_leaf
def bev_pool(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    bev_feat_shape: Sequence[int],
    interval_starts: Tensor,
    interval_lengths: Tensor,
) -> Tensor:
    """Sums depth times feature in each cell of a grid. The arguments are BEVDet's `bev_pool_v2`.

    `depth` is [B, N, D, H, W], `feat` is [B, N, H, W, C] and `bev_feat_shape` is (B, Z, Y, X, C).
    The result is [B, C, Z, Y, X]. `sorted_points` makes the ranks and the intervals.
    """
    batch, *grid, channels = bev_feat_shape
    if (batch, channels) != (feat.shape[0], feat.shape[-1]):
        raise ValueError(
            f"bev_pool: expected bev_feat_shape to have the B and C of feat {list(feat.shape)}, "
            f"got {list(bev_feat_shape)}"
        )
    points = ranks_depth, ranks_feat, ranks_bev, interval_starts, interval_lengths
    pooled = _pool(*extension.as_reals(feat, depth), feat, *points, grid=list(map(int, grid)))
    return pooled.permute(0, 4, 1, 2, 3).contiguous()


def sorted_points(cells: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The three ranks and the intervals' starts and lengths, in int32.

    `cells` is [B, N, D, H, W]. It has each point's index in the flattened [B, Z, Y, X], or -1.
    """
    _, _, bins, height, width = cells.shape
    inside = (cells.flatten() >= 0).nonzero()[:, 0]
    ranks_bev, order = cells.flatten()[inside].sort(stable=True)
    ranks_depth, plane = inside[order], height * width
    ranks_feat = ranks_depth // (bins * plane) * plane + ranks_depth % plane
    lengths = torch.unique_consecutive(ranks_bev, return_counts=True)[1]
    starts = lengths.cumsum(0) - lengths
    return ranks_depth.int(), ranks_feat.int(), ranks_bev.int(), starts.int(), lengths.int()
