"""The CPU time of an export with its check, beside that of torch's tracing exporter.

Each runs in a process of its own, as a user's does, so that it pays for the exporter's imports.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torchvision

import opgraft

from .report import Row, Target
from .timing import summarise
from .zoo import randomise

TRACED = "a traced export"
_ROUNDS = 3


def _seconds(how: str) -> float:
    """The network has about as many layers as YOLO11n, and gets an input of that one's size."""
    model, example = randomise(torchvision.models.efficientnet_b0()), torch.rand(1, 3, 640, 640)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "model.onnx"), time.process_time()
        if how == "ours":
            opgraft.to_onnx(model.eval(), example, path)
        else:
            torch.onnx.export(model.eval(), (example,), path, dynamo=False)
        return time.process_time() - start


def export_time() -> Iterator[Row]:
    def once(how: str) -> float:
        return float(subprocess.check_output([sys.executable, "-m", __name__, how]))

    ours, traced = zip(*((once("ours"), once(TRACED)) for _ in range(_ROUNDS)), strict=True)
    timings = {"ours": summarise(ours), TRACED: summarise(traced)}
    yield Row("Exporting EfficientNet-B0 at 640x640", timings, [Target(TRACED, at_most=3)])


if __name__ == "__main__":
    print(_seconds(sys.argv[1]))
