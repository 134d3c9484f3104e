from ._operators.bev_pool.function import bev_pool, sorted_points

__all__ = ["bev_pool", "sorted_points"]
