"""Exports the video model, runs it with and without our library, and builds an engine."""

import logging
import statistics
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.data import ImageNetInfo
from video_model import PICTURES, build

import opgraft


def report(runners: dict[str, opgraft.runtime.Runner], clips: Any, expected: Any) -> None:
    """Times the runners in turn, and prints the median of seven runs."""
    times: dict[str, list[float]] = {title: [] for title in runners}
    for _ in range(7):
        for title, runner in runners.items():
            time.sleep(0.1)  # lets the other runner's threads stop spinning
            start = time.perf_counter()
            runner.run({"clips": clips})
            times[title].append(time.perf_counter() - start)
    for title, runner in runners.items():
        results = runner.run({"clips": clips})
        errors = [
            f"{name} {np.linalg.norm(results[name] - want) / np.linalg.norm(want):.1e}"
            for name, want in expected.items()
            if name != "mask"
        ]
        flipped = np.count_nonzero(results["mask"] != expected["mask"])
        seconds = statistics.median(times[title])
        print(f"  {title} on {runner.device}: {seconds * 1e3:.1f} ms")
        print(f"    Errors against PyTorch: {', '.join(errors)}; {flipped} mask cells differ")


def main(folder: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    print("A video model: timm/resnet18.a1_in1k, with untrained temporal layers and head.")
    model, (clips,) = build()
    with torch.no_grad():
        expected = {name: tensor.numpy() for name, tensor in model(clips).items()}
    masks = expected["mask"].reshape(len(PICTURES), -1)
    for picture, logits, mask in zip(PICTURES, expected["logits"], masks, strict=True):
        label = ImageNetInfo().index_to_description(int(logits.argmax()))
        print(f"  {picture}: {label}; the head is {mask.mean():.0%} active")

    print("  Exporting...", flush=True)
    file, engine = folder / "video.onnx", folder / "video.engine"
    exported = opgraft.to_onnx(model, (clips,), file, dynamic_shapes={"clips": {0: "batch"}})
    print(f"  Wrote {file}, with {sum(exported.nodes.values())} nodes of ours")

    modes = {"Stock ONNX Runtime": "none", "With our library": "auto"}
    runners = {title: opgraft.load(file, kernels=mode, tf32=False) for title, mode in modes.items()}
    report(runners, clips.numpy(), expected)

    shapes = {"clips": [(batch, *clips.shape[1:]) for batch in (1, 2, 4)]}
    built = opgraft.build_engine(file, engine, shapes=shapes, tf32=False)
    print(f"  Wrote {engine} with {built.backend} {built.version}")
    try:
        runner = opgraft.load(engine)
    except opgraft.UnavailableError as error:
        print(textwrap.indent(textwrap.fill(f"The engine was not run: {error}", 90), "  "))
    else:
        report({"The engine": runner}, clips.numpy(), expected)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo"))
