"""Trains a small video model on two processes, beside its twin in plain PyTorch, and exports it.

Usage: torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_distributed.py [OUT.onnx]

The task is to tell which way a square moves. No single frame shows that, so the model has to use
its temporal shift.
"""

import logging
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import opgraft
from opgraft import nn, ops

FRAMES, SIZE, WIDTH, BATCH, STEPS = 4, 12, 16, 32, 60
DIRECTIONS = [(0, 1), (0, -1), (1, 0), (-1, 0)]


def make_batch(seed: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    clips = 0.1 * torch.randn(BATCH, FRAMES, 1, SIZE, SIZE, generator=generator)
    labels = torch.randint(len(DIRECTIONS), (BATCH,), generator=generator)
    starts = torch.randint(3, SIZE - 5, (BATCH, 2), generator=generator)
    for clip, label, (top, left) in zip(clips, labels.tolist(), starts.tolist(), strict=True):
        down, across = DIRECTIONS[label]
        for t, frame in enumerate(clip):
            y, x = top + t * down, left + t * across
            frame[:, y : y + 3, x : x + 3] += 1
    return clips, labels


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = torch.nn.Conv2d(1, WIDTH, 3, padding=1, bias=False)
        self.norm = nn.SyncBatchNorm(WIDTH, activation="silu")
        self.conv = nn.MaskedConv2d(WIDTH, WIDTH, 3, padding=1)
        self.classify = torch.nn.Linear(WIDTH, len(DIRECTIONS))

    def features(self, x: Tensor, mask: Tensor) -> Tensor:
        clips = self.norm(x).flatten(2).unflatten(0, (-1, FRAMES))
        shift = torch.tensor([[1, -1, 0, 0]]).expand(clips.shape[0], -1)
        return self.conv(ops.tin_shift(clips, shift).view_as(x), mask)

    def forward(self, clips: Tensor) -> Tensor:
        frames = clips.flatten(0, 1)
        features = F.silu(self.features(self.stem(frames), frames[:, 0] > 0.5))
        return self.classify(features.unflatten(0, (-1, FRAMES)).sum((1, 3, 4)) / (9 * FRAMES))


class PlainModel(Model):
    """The same model with none of our operators, for one process that has the whole batch."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = torch.nn.BatchNorm2d(WIDTH)

    def features(self, x: Tensor, mask: Tensor) -> Tensor:
        clips = F.silu(self.norm(x)).unflatten(0, (-1, FRAMES))
        later, earlier, still = clips.split([WIDTH // 4, WIDTH // 4, WIDTH // 2], 2)
        blank = torch.zeros_like(later[:, :1])
        parts = [torch.cat([blank, later[:, :-1]], 1), torch.cat([earlier[:, 1:], blank], 1), still]
        dense = F.conv2d(
            torch.cat(parts, 2).view_as(x), self.conv.weight, self.conv.bias, padding=1
        )
        return dense * mask[:, None]


def step(
    model: torch.nn.Module, optimiser: torch.optim.Optimizer, clips: Tensor, labels: Tensor
) -> Tensor:
    optimiser.zero_grad()
    loss = F.cross_entropy(model(clips), labels)
    loss.backward()
    optimiser.step()
    return loss.detach()


def export(model: Model, path: str) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    clips, labels = make_batch(STEPS)
    print(opgraft.to_onnx(model, (clips[:2],), path, dynamic_shapes={"clips": {0: "batch"}}))
    logits = torch.from_numpy(opgraft.load(path, device="cpu").run({"clips": clips})["output"])
    expected = model.eval()(clips)
    error = (logits - expected).norm() / expected.norm()
    right = (logits.argmax(1) == labels).sum()
    print(
        f"On new clips the file gets {right} of {BATCH} right, {error:.1e} from the trained model."
    )


def main(path: str) -> None:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model, twin = Model(), PlainModel()
    twin.load_state_dict(model.state_dict())
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, twin))
    for number in range(STEPS):
        clips, labels = make_batch(number)
        loss = step(parallel, ours, clips.chunk(size)[rank], labels.chunk(size)[rank])
        dist.all_reduce(loss)
        if rank == 0:
            plain = step(twin, theirs, clips, labels)
            if number % 10 == 0 or number == STEPS - 1:
                print(
                    f"step {number:2}: loss {loss / size:.5f}, plain PyTorch {plain:.5f}",
                    flush=True,
                )
    dist.destroy_process_group()
    if rank == 0:
        export(model, path)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "build/trained.onnx")
