"""All that a YOLO's job takes outside its network, from a 1080p frame to boxes and masks.

The network is replaced by one that gives a fixed table. The peer is the usual pipeline around a
raw file: a letterbox with OpenCV, and NMS and masks with torchvision and PyTorch.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
import torchvision
from onnx import helper, numpy_helper
from torch import Tensor

import opgraft
from opgraft.runtime import Runner, run_picture

from .cpu import THREADS
from .masks import TOLERANCE, plain_masks
from .report import Row, Target
from .timing import on_cpu

_PEER, _ALONE = "OpenCV and PyTorch", "those on one thread"
_FRAME, _SIDE, _ROWS, _TOP = [1080, 1920], 640, 360, 140  # the frame fills these rows of the input
_CANDIDATES, _CLASSES, _PROTOTYPES, _STRIDE = 8400, 80, 32, 4
_LEAST, _IOU, _SLOTS, _TWINS = 0.25, 0.7, 300, 10


def _outputs(objects: int, masks: bool) -> list[Tensor]:
    """Each object has several candidates, which lie close together."""
    sides = 20 + 120 * torch.rand(objects, 2)
    room = torch.tensor([_SIDE, _ROWS]) - sides - 4
    centres = torch.tensor([2, _TOP + 2]) + sides / 2 + room * torch.rand(objects, 2)
    table = torch.rand(_CANDIDATES, 4 + _CLASSES) / 100
    found = torch.randperm(_CANDIDATES)[: objects * _TWINS]
    table[found, :4] = torch.cat([centres, sides], 1).repeat(_TWINS, 1) + torch.rand(len(found), 4)
    labels = torch.randint(_CLASSES, (objects,)).repeat(_TWINS)
    table[found, 4 + labels] = 0.3 + 0.6 * torch.randperm(len(found)) / len(found)
    if not masks:
        return [table.T[None]]
    table = torch.cat([table, torch.randn(_CANDIDATES, _PROTOTYPES)], 1)
    return [table.T[None], torch.randn(1, _PROTOTYPES, _SIDE // _STRIDE, _SIDE // _STRIDE)]


def _write(path: Path, outputs: list[Tensor]) -> None:
    """With the metadata that Ultralytics writes. The results read one pixel, or they would fold."""
    names = [f"output{i}" for i in range(len(outputs))]
    declared = (f"float{list(t.shape)} {name}" for name, t in zip(names, outputs, strict=True))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]>
        head (float[1, 3, {_SIDE}, {_SIDE}] images) => ({", ".join(declared)}) {{
            corner = Constant <value = int64[4] {{0, 0, 0, 0}}> ()
            pixel = GatherND (images, corner)
            zero = Sub (pixel, pixel)
            {" ".join(f"{name} = Add ({name}_values, zero)" for name in names)}
        }}"""
    )
    for name, tensor in zip(names, outputs, strict=True):
        model.graph.initializer.append(numpy_helper.from_array(tensor.numpy(), f"{name}_values"))
    keys = {"author": "Ultralytics", "stride": 32, "imgsz": [_SIDE, _SIDE]}
    keys |= {"task": "segment" if len(outputs) > 1 else "detect"}
    keys |= {"names": {label: str(label) for label in range(_CLASSES)}}
    helper.set_model_props(model, {key: str(value) for key, value in keys.items()})
    onnx.save(model, path)


def _ours(runner: Runner, frame: Any) -> list[Any]:
    found = run_picture(runner, frame, score_threshold=_LEAST, channels="bgr")
    masks = [] if found.masks is None else [found.mask(i) for i in range(len(found.boxes))]
    return [found.boxes, found.scores, found.labels, *masks]


def _usual(runner: Runner, frame: Any) -> list[Any]:
    import cv2

    resized = cv2.resize(frame, (_SIDE, _ROWS))
    padded = cv2.copyMakeBorder(resized, _TOP, _TOP, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
    images = cv2.dnn.blobFromImage(padded, 1 / 255, swapRB=True)
    table, *prototypes = (torch.from_numpy(a)[0] for a in runner.run({"images": images}).values())
    table = table[:, table[4 : 4 + _CLASSES].amax(0) > _LEAST].T
    scores, labels = table[:, 4 : 4 + _CLASSES].max(1)
    boxes = torchvision.ops.box_convert(table[:, :4], "cxcywh", "xyxy")
    kept = torchvision.ops.batched_nms(boxes, scores, labels, _IOU)[:_SLOTS]
    boxes = (boxes[kept] - torch.tensor([0, _TOP] * 2)) * (_FRAME[1] / _SIDE)
    if not prototypes:
        return [boxes, scores[kept], labels[kept]]
    shown = prototypes[0][:, _TOP // _STRIDE : (_TOP + _ROWS) // _STRIDE]
    masks = plain_masks(shown, table[kept, 4 + _CLASSES :], boxes, _FRAME)
    return [boxes, scores[kept], labels[kept], *masks]


def _on_one_thread(runner: Runner, frame: Any) -> list[Any]:
    """Which can be the faster way, as the three libraries' idle threads spin against each other."""
    import cv2

    cv2.setNumThreads(1), torch.set_num_threads(1)
    found = _usual(runner, frame)
    cv2.setNumThreads(THREADS), torch.set_num_threads(THREADS)
    return found


def outside_the_network() -> Iterator[Row]:
    frame = torch.randint(256, (*_FRAME, 3), dtype=torch.uint8).numpy()
    for objects, masks in ((20, False), (300, False), (20, True)):
        with tempfile.TemporaryDirectory() as name:
            _write(raw := Path(name, "raw.onnx"), _outputs(objects, masks))
            finished = Path(name, "finished.onnx")
            opgraft.convert_onnx(raw, finished, detector=True, score_threshold=_LEAST)
            load = partial(opgraft.load, device="cpu", threads=THREADS)
            rivals = {"ours": partial(_ours, load(finished), frame)}
            rivals[_PEER] = partial(_usual, load(raw), frame)
            rivals[_ALONE] = partial(_on_one_thread, load(raw, threads=1), frame)
        title = f"A YOLO outside its network, {objects} objects{' with masks' if masks else ''}"
        timings = on_cpu(rivals, TOLERANCE if masks else 1e-5)
        fastest = min(_PEER, _ALONE, key=lambda peer: timings[peer].seconds)
        yield Row(title, timings, [Target(fastest, at_least=4 if masks else 2)])
