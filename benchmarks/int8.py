"""INT8 files beside their fp32 ones, and beside the file of ONNX Runtime's own quantiser.

Half of the pictures in the folder PICTURES go to `quantize`, and the other half show how far the
files agree. YOLO_FILE names a file that Ultralytics exported.
"""

import functools
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from onnxruntime import InferenceSession, SessionOptions

import opgraft
from opgraft._pictures.running import picture_as_input
from opgraft.runtime import read_picture

from .cpu import THREADS
from .given import NotGiven, given
from .report import Row, Target
from .timing import on_cpu

Arrays = dict[str, Any]
Runs = dict[str, Callable[[Arrays], Arrays]]

FP32, BY_HAND = "its fp32 file", "onnxruntime.quantization"
_CONFIDENT, _FOUND, _SAME_PLACE = 0.4, 0.25, 0.75
_SETTINGS: dict[str, dict[str, Any]] = {
    "ours": {"target": "cpu"},
    "ours, for any runtime": {},
    "ours, with every layer": {"target": "cpu", "tolerance": 9, "rank": False},
}


def _pictures() -> list[Path]:
    found = sorted(given("PICTURES", what := "a folder of 4 or more .jpg files").glob("*.jpg"))
    if len(found) < 4:
        raise NotGiven(f"PICTURES does not name {what}")
    return found


def _by_hand(model: torch.nn.Module, samples: list[Arrays], folder: Path) -> Runs:
    """The stock export, with the settings that ONNX Runtime advises for its CPU provider."""
    from onnxruntime import quantization

    ((name, example),) = samples[0].items()
    stock, path = folder / "stock.onnx", folder / "by-hand.onnx"
    example = torch.from_numpy(example)
    torch.onnx.export(
        model, (example,), stock, input_names=[name], external_data=False, verbose=False
    )
    reader = types.SimpleNamespace(get_next=functools.partial(next, iter(samples), None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(stock, path, reader, per_channel=True, activation_type=unsigned)
    settings = SessionOptions()
    settings.intra_op_num_threads = THREADS
    session = InferenceSession(path, settings)
    return {BY_HAND: lambda feeds: {"output": session.run(None, feeds)[0]}}


def _same_class(ours: list[Arrays], theirs: list[Arrays]) -> str:
    got, want = (np.concatenate([each["output"] for each in side]) for side in (ours, theirs))
    same = np.sum(got.argmax(1) == want.argmax(1))
    return f"the same best class in {same} of {len(want)} pictures"


def _same_objects(ours: list[Arrays], theirs: list[Arrays]) -> str:
    found: list[bool] = []
    for one, other in zip(theirs, ours, strict=True):
        boxes = (torch.from_numpy(each["boxes"][0]) for each in (one, other))
        alike = torchvision.ops.box_iou(*boxes).numpy() > _SAME_PLACE
        alike &= (other["labels"] == one["labels"].T) & (other["scores"] > _FOUND)
        found += list(alike.any(1)[one["scores"][0] > _CONFIDENT])
    return f"finds {sum(found)} of fp32's {len(found)} confident objects"


def _row(
    name: str,
    source: Path,
    samples: list[Arrays],
    agreement: Callable[[list[Arrays], list[Arrays]], str],
    target: Target,
    peers: Runs,
) -> Row:
    runs, notes = {}, []
    for key, settings in _SETTINGS.items():
        report = opgraft.quantize(source, source.with_stem(key), samples[::2], **settings)
        runs[key] = opgraft.load(report.path, device="cpu", threads=THREADS).run
        notes.append(f"{key}: {report}")
    runs |= {FP32: opgraft.load(source, device="cpu", threads=THREADS).run} | peers
    results = {key: list(map(run, samples[1::2])) for key, run in runs.items()}
    notes += [f"{key}: {agreement(results[key], results[FP32])}" for key in runs if key != FP32]
    rivals = {key: functools.partial(run, samples[0]) for key, run in runs.items()}
    return Row(name, on_cpu(rivals, unchecked=rivals, rounds=15), [target], notes)


def resnet50() -> Iterator[Row]:
    import timm

    pictures, model = _pictures(), timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = [prepare(read_picture(each))[None] for each in pictures]
    samples = [{"images": each.numpy()} for each in images]
    with tempfile.TemporaryDirectory() as name:
        source = Path(name, "fp32.onnx")
        opgraft.to_onnx(model, images[0], source, input_names=["images"], verify=False)
        peers, target = _by_hand(model, samples[::2], Path(name)), Target(BY_HAND, at_least=0.95)
        yield _row("ResNet-50 in INT8", source, samples, _same_class, target, peers)


def yolo() -> Iterator[Row]:
    pictures, original = _pictures(), given("YOLO_FILE", "a file that Ultralytics exported")
    with tempfile.TemporaryDirectory() as name:
        source = opgraft.convert_onnx(original, Path(name, "fp32.onnx"), detector=True).path
        runner = opgraft.load(source, device="cpu")
        samples = [picture_as_input(runner, each) for each in pictures]
        target = Target(FP32, at_least=1.2)
        yield _row("A YOLO in INT8", source, samples, _same_objects, target, {})


GROUPS = {"int8/resnet50": resnet50, "int8/yolo": yolo}
