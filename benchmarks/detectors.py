"""torchvision's detectors at full size, beside their traced exports on ONNX Runtime.

The weights are random, and most boxes have a class above the threshold. So the heads that follow
NMS work on as many boxes in the traced file as in ours.
"""

import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import opgraft
from opgraft.compat.detectors._agreement import disagreement

from .cpu import THREADS
from .report import Row, Target
from .timing import on_cpu

TRACED = "traced torchvision"
LARGE = 800, 1088
# Each detector's name in torchvision, the picture's size, and how many times as fast ours must be.
DETECTORS = {
    "ssdlite": ("ssdlite320_mobilenet_v3_large", (320, 320), 5),
    "ssd": ("ssd300_vgg16", (300, 300), 1),
    "retinanet": ("retinanet_resnet50_fpn", LARGE, 1),
    "fcos": ("fcos_resnet50_fpn", LARGE, 1),
    "faster_rcnn_mobilenet": ("fasterrcnn_mobilenet_v3_large_320_fpn", (320, 448), 1),
    "faster_rcnn": ("fasterrcnn_resnet50_fpn", LARGE, 1),
    "mask_rcnn": ("maskrcnn_resnet50_fpn", LARGE, 1),
    "keypoint_rcnn": ("keypointrcnn_resnet50_fpn", LARGE, 1),
}
_TAIL_TARGET = 8
_SIGMOID_BIAS = -5.0  # of logits with a spread of 1: 2% of the scores pass, in 85% of the boxes
_COMPARED = "boxes", "scores", "labels"


def _detector(name: str) -> tuple[Any, Tensor]:
    models = import_module("torchvision.models")
    families = import_module(".families.torchvision", __package__)
    builder, size, _ = DETECTORS[name]
    images = families.pictures(1, size)
    model = models.get_model(builder, weights=None, weights_backbone=None)
    families.randomise(model, images).requires_grad_(False)
    if name in ("retinanet", "fcos"):
        model.head.classification_head.cls_logits.bias += _SIGMOID_BIAS
    return model, images


class _Calls(nn.Module):
    def __init__(self, function: Callable[..., Any], *modules: nn.Module) -> None:
        """`modules` are those that the function uses."""
        super().__init__()
        self.function, self.used = function, nn.ModuleList(modules)

    def forward(self, *args: Tensor) -> Any:
        return self.function(*args)


def _row(
    title: str, model: nn.Module, run: Callable[..., Any], args: Sequence[Tensor], target: float
) -> Row:
    """`run` takes a function of the images, and then `args`."""

    def traced(images: Tensor) -> list[Tensor]:
        result = model([images[0]])[0]
        return [*(result.pop(name) for name in _COMPARED), *result.values()]

    ours, names = opgraft.deployable(model), [f"input{i}" for i in range(len(args))]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer's, about torchvision's code
        paths = {"ours": Path(folder, "ours.onnx"), TRACED: Path(folder, "traced.onnx")}
        module = _Calls(functools.partial(run, ours), ours).eval()
        opgraft.to_onnx(module, tuple(args), paths["ours"], input_names=names, verify=False)
        torch.onnx.export(
            _Calls(functools.partial(run, traced), model).eval(),
            tuple(args),
            paths[TRACED],
            input_names=names,
            output_names=_COMPARED,
            dynamo=False,
        )
        feeds = {name: each.numpy() for name, each in zip(names, args, strict=True)}
        rivals = {
            name: functools.partial(opgraft.load(path, device="cpu", threads=THREADS).run, feeds)
            for name, path in paths.items()
        }
    got, want = rivals["ours"](), rivals[TRACED]()
    count = int(got["count"][0])
    if fault := disagreement(
        {name: torch.tensor(got[name][0, :count]) for name in _COMPARED},
        {name: torch.tensor(want[name]) for name in _COMPARED},
        None,
    ):
        raise AssertionError(f"our file differs from the traced one: {fault}")
    notes = [f"both find the same {count} objects"]
    if "masks" in got:
        notes.append("the traced file pastes its masks into the picture, and ours does not")
    timings = on_cpu(rivals, unchecked=[TRACED], rounds=4)
    return Row(title, timings, [Target(TRACED, at_least=target)], notes)


def _whole(name: str) -> Iterator[Row]:
    model, images = _detector(name)
    builder, _, target = DETECTORS[name]
    title = f"{builder} {list(images.shape)}"
    yield _row(title, model, lambda detect, images: detect(images), [images], target)


def _last_maps(model: Any, images: Tensor) -> list[Tensor]:
    """What the last convolutions give: each level's class logits, and then each level's deltas."""
    features = list(model.backbone(model.transform(list(images))[0].tensors).values())
    classes, boxes = model.head.classification_head, model.head.regression_head
    if hasattr(classes, "module_list"):
        layers = [*classes.module_list, *boxes.module_list]
        return [layer(each) for layer, each in zip(layers, features * 2, strict=True)]
    logits = [classes.cls_logits(classes.conv(each)) for each in features]
    return logits + [boxes.bbox_reg(boxes.conv(each)) for each in features]


def _tail(name: str) -> Iterator[Row]:
    """The model's layers are replaced by ones that hand on the file's inputs."""
    model, images = _detector(name)
    maps = _last_maps(model, images)
    levels, given = len(maps) // 2, []

    def deltas_beside(logits: Tensor) -> Tensor:
        return next(given[levels + i] for i in range(levels) if given[i] is logits)

    def run(detect: Callable[[Tensor], Any], *inputs: Tensor) -> Any:
        given[:] = inputs
        return detect(torch.zeros(images.shape))  # only its size matters

    model.backbone = _Calls(lambda _: {str(i): given[i] for i in range(levels)})
    classes, boxes = model.head.classification_head, model.head.regression_head
    if hasattr(classes, "module_list"):
        classes.module_list = nn.ModuleList(nn.Identity() for _ in range(levels))
        boxes.module_list = nn.ModuleList(_Calls(deltas_beside) for _ in range(levels))
    else:
        classes.conv = classes.cls_logits = boxes.conv = nn.Identity()
        boxes.bbox_reg = _Calls(deltas_beside)
    yield _row(f"The tail of {DETECTORS[name][0]}", model, run, maps, _TAIL_TARGET)


GROUPS: dict[str, Callable[[], Iterator[Row]]] = {
    **{f"tail_{name}": functools.partial(_tail, name) for name in ("ssdlite", "retinanet")},
    **{f"whole_{name}": functools.partial(_whole, name) for name in DETECTORS},
}
