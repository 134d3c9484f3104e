"""Trains a tiny camera-to-ground model on made-up scenes, exports it, and runs the file.

Usage: train.py OUTPUT.onnx

Six cameras face outwards. Each column of a picture sees one post, whose colour gives its
distance. The model learns to lift each column to that distance, and marks the posts on a map.
"""

import math
import sys

import torch
from bev_pool import bev_pool, sorted_points
from torch import Tensor

import opgraft

CAMERAS, BINS, HEIGHT, WIDTH, CHANNELS, SIDE = 6, 8, 2, 6, 8, 24
STEPS = 300


def frustum_cells() -> Tensor:
    """[1, N, D, H, W]: the cell on the ground under each point."""
    angles = torch.arange(CAMERAS * WIDTH).view(CAMERAS, 1, 1, WIDTH) * math.tau / (CAMERAS * WIDTH)
    distances = torch.arange(BINS).view(BINS, 1, 1) + 4
    x, y = ((SIDE / 2 + distances * along(angles)).long() for along in (torch.cos, torch.sin))
    return (y * SIDE + x).expand(1, -1, -1, HEIGHT, -1)


def scene() -> tuple[Tensor, Tensor]:
    """Pictures [N, 3, H, W], and the map of their posts."""
    distances = torch.randint(BINS, (CAMERAS, 1, 1, WIDTH)).expand(-1, 1, HEIGHT, -1)
    posts = torch.zeros(SIDE * SIDE).index_fill(
        0, frustum_cells()[0].gather(1, distances).flatten(), 1
    )
    colours = (distances >> torch.arange(3).view(3, 1, 1) & 1) * 2 - 1
    return colours + 0.1 * torch.randn(colours.shape), posts.view(1, 1, SIDE, SIDE)


class Mapper(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lift = torch.nn.Sequential(
            torch.nn.Conv2d(3, 32, 1), torch.nn.ReLU(), torch.nn.Conv2d(32, BINS + CHANNELS, 1)
        )
        self.head = torch.nn.Conv2d(CHANNELS, 1, 1)
        torch.nn.init.constant_(self.head.bias, -4)  # most cells are empty
        self.points = sorted_points(frustum_cells())

    def forward(self, pictures: Tensor) -> Tensor:
        depth, feat = self.lift(pictures).unsqueeze(0).split([BINS, CHANNELS], 2)
        ranks, intervals, shape = self.points[:3], self.points[3:], (1, 1, SIDE, SIDE, CHANNELS)
        ground = bev_pool(depth.softmax(2), feat.movedim(2, -1), *ranks, shape, *intervals)
        return self.head(ground.squeeze(2))


def main(path: str) -> None:
    torch.manual_seed(0)
    model = Mapper()
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(STEPS + 1):
        pictures, posts = scene()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(pictures), posts)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    pictures, posts = scene()
    print(opgraft.to_onnx(model, pictures, path))
    runner = opgraft.load(path)
    marked = runner.run({"pictures": pictures.numpy()})["output"] > 0
    print(*runner.nodes, sep="\n")
    print(f"The file marks {(marked == posts.numpy()).mean():.1%} of a new map's cells rightly.")


if __name__ == "__main__":
    main(sys.argv[1])
