from torch import Tensor


def bev_pool(
    depth: Tensor,
    feat: Tensor,
    ranks_depth: Tensor,
    ranks_feat: Tensor,
    ranks_bev: Tensor,
    *intervals: Tensor,
    grid: list[int],
) -> Tensor:
    """The intervals only repeat what `ranks_bev` says."""
    batch, channels = feat.shape[0], feat.shape[4]
    weights = depth.flatten().index_select(0, ranks_depth).unsqueeze(1)
    points = weights * feat.flatten(0, 3).index_select(0, ranks_feat)
    empty = feat.new_zeros(batch * grid[0] * grid[1] * grid[2], channels)
    pooled = empty.scatter_add(0, ranks_bev.unsqueeze(1).expand_as(points), points)
    return pooled.view(batch, *grid, channels)
