"""Unmodified models: exported, verified, built, and timed beside their stock exports.

Each export runs in a process of its own, so that its CPU time and peak memory can be read.
"""

import functools
import gc
import json
import logging
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import opgraft
from opgraft._matching.fx import rewrite
from opgraft.graph._export.passes import functional

from . import zoo
from .cpu import STOCK, THREADS
from .report import Row, Target
from .timing import on_cpu, resident_peak, summarise

TENTH = "ours, at a tenth of the depth"
EXPORTED = "our own export"
TARGETS = {"deformable_detr": 2, "guided_anchoring": 1.5, "deformable_encoder": 1.5}


def _export(name: str, how: str, folder: Path) -> dict[str, Any]:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.manual_seed(0)
    entry = getattr(zoo, name)(False)
    model, path, result = entry.model.eval(), folder / f"{how}.onnx", {"weights": entry.weights}
    options = entry.options
    np.save(folder / "x.npy", entry.example[0].numpy())
    start = time.process_time()
    if how == "stock":
        torch.onnx.export(model, entry.example, path, external_data=False, verbose=False, **options)
    else:
        report = opgraft.to_onnx(model, entry.example, path, **options)
        result["shapes"] = len({tuple(check.shapes["x"]) for check in report.checks})
        assert result["shapes"] == 1 + entry.any_batch
        result["rewrites"] = Counter(finding.rule for finding in report.rewrites)
        result["left"] = len(report.near_misses)
        result["error"] = max(check.error for check in report.checks)
    result["seconds"] = time.process_time() - start
    return result | {"megabytes": resident_peak() / 2**20}


def _model(name: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        folder, results = Path(temporary), {}
        for how in ("ours", "stock"):
            done = subprocess.run(
                [sys.executable, "-m", __name__, name, how, folder], capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(done.stderr[-3000:])
            results[how] = json.loads(done.stdout.splitlines()[-1])
        x = np.load(folder / "x.npy")[:1]
        shapes = {
            "x": [x.shape, x.shape, (4 if results["ours"]["shapes"] > 1 else 1, *x.shape[1:])]
        }
        engine = opgraft.build_engine(
            folder / "ours.onnx",
            folder / "m.engine",
            shapes=shapes,
            backend="tensorrt_rtx",
            verify=False,
        )
        rivals = {
            key: functools.partial(
                opgraft.load(folder / f"{how}.onnx", device="cpu", threads=THREADS).run, {"x": x}
            )
            for key, how in (("ours", "ours"), (STOCK, "stock"))
        }
    ours, stock = results["ours"], results["stock"]
    notes = [
        f"weights: {ours['weights']}; rewrites: {ours['rewrites']}; near misses: {ours['left']}",
        f"error {ours['error']:.1e} at {ours['shapes']} shapes",
        f"RTX engine of {engine.size / 1e6:.0f} MB",
        *(
            f"export with its check: {ours[unit]:.0f} {unit}, "
            f"{ours[unit] / stock[unit]:.2f} x stock (target <= 2)"
            for unit in ("seconds", "megabytes")
        ),
    ]
    target = Target(STOCK, at_least=TARGETS.get(name, 1))
    yield Row(f"{name} {list(x.shape)}", on_cpu(rivals, 1e-4, rounds=15), [target], notes)


def converted() -> Iterator[Row]:
    """Deformable DETR's stock export after `convert_onnx`, beside our own export of the model."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for how in ("ours", "stock"):
            _export("deformable_detr", how, folder)
        feeds = {"x": np.load(folder / "x.npy")[:1]}
        report = opgraft.convert_onnx(folder / "stock.onnx", folder / "new.onnx", inputs=feeds)
        rivals = {
            key: functools.partial(
                opgraft.load(folder / f"{name}.onnx", device="cpu", threads=THREADS).run, feeds
            )
            for key, name in (("ours", "new"), (EXPORTED, "ours"), (STOCK, "stock"))
        }
    name, notes = f"deformable_detr {list(feeds['x'].shape)}, converted", str(report).splitlines()
    yield Row(name, on_cpu(rivals, 1e-4, rounds=15), [Target(EXPORTED, at_least=0.95)], notes[1:])


def depth() -> Iterator[Row]:
    """Rewriting alone, on blocks that every rule matches in."""

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            layers = [zoo.TemporalShift(16), torch.nn.Conv2d(16, 16, 1), torch.nn.BatchNorm2d(16)]
            self.layers = torch.nn.Sequential(zoo.TemporalInterlace(16), torch.nn.ReLU(), *layers)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.layers(x) * (x[:, :1] > 0) + x

    def seconds(count: int) -> float:
        model = torch.nn.Sequential(*(Block() for _ in range(count))).eval()
        program = functional(torch.export.export(model, (torch.randn(zoo.FRAMES, 16, 4, 4),)))
        gc.collect()  # or the capture's garbage sets off a walk of all of torch in some rounds
        start = time.perf_counter()
        assert len(rewrite(program)[0]) == 4 * count
        return time.perf_counter() - start

    tenth, whole = zip(*((seconds(4), seconds(40)) for _ in range(3)), strict=True)
    timings = {"ours": summarise(whole), TENTH: summarise(tenth)}
    yield Row("Rewriting 40 blocks", timings, [Target(TENTH, at_most=13)])


GROUPS: dict[str, Callable[[], Iterator[Row]]] = {
    **{model.__name__: functools.partial(_model, model.__name__) for model in zoo.MODELS},
    "converted": converted,
    "depth": depth,
}

if __name__ == "__main__":
    print(json.dumps(_export(sys.argv[1], sys.argv[2], Path(sys.argv[3]))))
