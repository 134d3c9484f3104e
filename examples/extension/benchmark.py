"""Times the CPU kernels against the reference, at the sizes of BEVDet's ResNet-50 model."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from bev_pool import bev_pool, sorted_points
from bev_pool._operators.bev_pool import reference
from torch import Tensor

import opgraft

CAMERAS, BINS, HEIGHT, WIDTH, CHANNELS, SIDE = 6, 59, 16, 44, 80, 128
METRES_IN_A_CELL, ROUNDS = 0.8, 15


def frustum_cells() -> Tensor:
    """Level cameras that face outwards, with a bin for each metre."""
    angles = torch.arange(CAMERAS * WIDTH).view(CAMERAS, 1, 1, WIDTH) * math.tau / (CAMERAS * WIDTH)
    distances = (torch.arange(BINS).view(BINS, 1, 1) + 1) / METRES_IN_A_CELL
    x, y = ((SIDE / 2 + distances * along(angles)).floor() for along in (torch.cos, torch.sin))
    inside = (x >= 0) & (x < SIDE) & (y >= 0) & (y < SIDE)
    return torch.where(inside, y * SIDE + x, -1).long().expand(1, -1, -1, HEIGHT, -1)


class Pool(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.points = sorted_points(frustum_cells())
        self.long_ranks = [each.long() for each in self.points[:3]]

    def forward(self, depth: Tensor, feat: Tensor) -> Tensor:
        shape = 1, 1, SIDE, SIDE, CHANNELS
        return bev_pool(depth, feat, *self.points[:3], shape, *self.points[3:])

    def plain(self, depth: Tensor, feat: Tensor) -> Tensor:
        pooled = reference.bev_pool(depth, feat, *self.long_ranks, grid=[1, SIDE, SIDE])
        return pooled.permute(0, 4, 1, 2, 3).contiguous()


def compare(title: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    """The two take turns, so that drift in the machine's speed reaches both."""
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for function, taken in zip((ours, theirs), times, strict=True):
            time.sleep(0.05)  # for the other one's threads to stop spinning
            function()
            start = time.perf_counter()
            function()
            taken.append(1e3 * (time.perf_counter() - start))
    kernel, plain = map(statistics.median, times)
    print(f"{title}: {kernel:.2f} ms against {plain:.1f} ms, {plain / kernel:.1f} times as fast")


def main() -> None:
    model = Pool()
    depth = torch.rand(1, CAMERAS, BINS, HEIGHT, WIDTH)
    feat = torch.randn(1, CAMERAS, HEIGHT, WIDTH, CHANNELS)
    print(f"{len(model.points[0])} points, {torch.get_num_threads()} threads")
    compare("PyTorch, forward", lambda: model(depth, feat), lambda: model.plain(depth, feat))

    def train(function: Callable[..., Tensor]) -> Callable[[], object]:
        leaves = depth.clone().requires_grad_(), feat.clone().requires_grad_()
        grad = torch.randn(1, CHANNELS, 1, SIDE, SIDE)
        return lambda: torch.autograd.grad(function(*leaves), leaves, grad)

    compare("PyTorch, forward and backward", train(model), train(model.plain))
    with tempfile.TemporaryDirectory() as folder:
        path = opgraft.to_onnx(model, (depth, feat), Path(folder, "pool.onnx")).path
        kernel, body = (opgraft.load(path, device="cpu", kernels=each) for each in ("all", "none"))
    feeds = {"depth": depth.numpy(), "feat": feat.numpy()}
    compare("ONNX Runtime", lambda: kernel.run(feeds), lambda: body.run(feeds))


if __name__ == "__main__":
    main()
