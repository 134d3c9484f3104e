import math

import pytest
import torch
from bev_pool import bev_pool, sorted_points
from bev_pool._operators.bev_pool import reference

from opgraft import testing

AXES = ["bndhw", "bnhw.", "p", "p", "p"]
forward = testing.Operator("bev_pool", package="bev_pool", axes=[*AXES, "k", "k"])
backward = testing.Operator(
    "bev_pool_backward", testing.gradients_of(reference.bev_pool), package="bev_pool"
)


def scene(frustums, channels, grid, outside=0.2):
    batch, cameras, _, height, width = frustums
    cells = torch.randint(batch * math.prod(grid), frustums)
    cells[torch.rand(frustums) < outside] = -1
    feat = testing.randn(batch, cameras, height, width, channels)
    return [testing.randn(*frustums).softmax(2), feat, *sorted_points(cells)]


def case(name, frustums, channels, grid, **options):
    def inputs():
        return scene(frustums, channels, grid, **options)

    forward.case(name, inputs, grid=grid)
    backward.case(
        name, lambda: [*inputs()[:5], testing.randn(frustums[0], *grid, channels)], grid=grid
    )


def spoiled(position, change):
    def inputs():
        tensors = scene((1, 2, 3, 4, 5), 4, [1, 3, 4])
        tensors[position] = change(tensors[position])
        return tensors

    return inputs


case("small", (2, 2, 3, 4, 5), 8, [2, 3, 4])
case("bevdets_channels", (1, 2, 5, 3, 4), 80, [1, 5, 4])
case("several_tiles", (1, 1, 3, 2, 3), 211, [1, 2, 3])
case("pairs_of_channels", (1, 1, 3, 2, 3), 6, [1, 2, 3])
case("mostly_empty_cells", (1, 3, 4, 9, 11), 4, [2, 30, 31])
case("one_cell", (1, 2, 9, 5, 7), 3, [1, 1, 1])
case("no_points", (1, 2, 3, 4, 5), 8, [1, 3, 4], outside=1)
for name, position, change, message in [
    ("feature_size", 1, lambda feat: feat[:, :, 1:], "feat of shape"),
    ("rank_past_the_end", 3, lambda ranks: ranks + 39, "ranks below 120, 40 and 12"),
    ("negative_rank", 2, lambda ranks: ranks - 119, "ranks below"),
    ("unsorted_cells", 4, lambda ranks: 11 - ranks, "runs of equal cells"),
    ("short_intervals", 6, lambda lengths: lengths - 1, "runs of equal cells"),
]:
    forward.bad(name, spoiled(position, change), message, grid=[1, 3, 4])


@pytest.mark.parametrize("check", testing.checks(forward, backward), ids=str)
def test_operator(check):
    check()


def test_the_function_sums_each_cells_points():
    cells, depth, feat = (
        torch.randint(-1, 6, (1, 2, 3, 2, 2)),
        torch.rand(1, 2, 3, 2, 2),
        torch.randn(1, 2, 2, 2, 5),
    )
    points = sorted_points(cells)
    pooled = bev_pool(depth, feat, *points[:3], (1, 1, 2, 3, 5), *points[3:])
    lifted = depth.unsqueeze(-1) * feat.unsqueeze(2)
    sums = torch.stack([lifted[cells == cell].sum(0) for cell in range(6)], 1)
    testing.assert_close(pooled, sums.view(1, 5, 1, 2, 3))
