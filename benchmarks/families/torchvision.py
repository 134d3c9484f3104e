"""torchvision's detectors, with its own heads on narrow backbones."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection import (
    faster_rcnn,
    fcos,
    keypoint_rcnn,
    mask_rcnn,
    retinanet,
    rpn,
    ssd,
    ssdlite,
)
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import opgraft

from .subject import Subject

CLASSES, KEYPOINTS, WIDTH = 5, 3, 16
SIZE = 75, 110  # which the models enlarge, and then pad
LIMIT = 20  # detections
_RESIZING = {"min_size": 100, "max_size": 160}
_RATIOS = 0.5, 1.0, 2.0
_FEWEST_FOR_A_MEAN = 8


def _stages(count: int, width: int) -> nn.Sequential:
    """Stage i has a stride of 2 ** (i + 1)."""
    return nn.Sequential(
        *(Conv2dNormActivation(width if i else 3, width, stride=2) for i in range(count))
    )


def _pyramid(stages: range, width: int = WIDTH, extra: nn.Module | None = None) -> nn.Module:
    names = {str(stage): str(level) for level, stage in enumerate(stages)}
    return BackboneWithFPN(_stages(stages.stop, width), names, [width] * len(names), width, extra)


def _anchors(*sizes: tuple[int, ...], ratios: tuple[float, ...] = _RATIOS) -> AnchorGenerator:
    return AnchorGenerator(sizes, (ratios,) * len(sizes))


def _pooler(size: int) -> MultiScaleRoIAlign:
    return MultiScaleRoIAlign(["0", "1", "2"], size, 2, canonical_scale=64)


def _rcnn(kind: type = detection.FasterRCNN, v2: bool = False, **options: Any) -> nn.Module:
    box_head = (
        faster_rcnn.FastRCNNConvFCHead((WIDTH, 7, 7), [WIDTH], [32], nn.BatchNorm2d)
        if v2
        else faster_rcnn.TwoMLPHead(WIDTH * 49, 32)
    )
    defaults = {
        "backbone": _pyramid(range(1, 4)),
        "rpn_anchor_generator": _anchors((16,), (32,), (64,), (96,)),
        "rpn_head": rpn.RPNHead(WIDTH, len(_RATIOS), conv_depth=2 if v2 else 1),
        "rpn_pre_nms_top_n_test": 100,
        "rpn_post_nms_top_n_test": 60,
        "box_roi_pool": _pooler(7),
        "box_head": box_head,
        "box_predictor": faster_rcnn.FastRCNNPredictor(32, CLASSES),
        "box_detections_per_img": LIMIT,
    }
    model: nn.Module = kind(**_RESIZING | defaults | options)
    return model


def _mobile_rcnn() -> nn.Module:
    """As with MobileNet, both levels have one stride, and the proposals have a threshold."""
    body = nn.Sequential(*_stages(4, WIDTH), Conv2dNormActivation(WIDTH, WIDTH, groups=WIDTH))
    return _rcnn(
        backbone=BackboneWithFPN(body, {"3": "0", "4": "1"}, [WIDTH] * 2, WIDTH),
        rpn_anchor_generator=_anchors(*[(16, 32, 64)] * 3),
        rpn_head=None,
        rpn_score_thresh=0.05,
        box_roi_pool=None,
    )


def _mask_rcnn(v2: bool = False) -> nn.Module:
    return _rcnn(
        detection.MaskRCNN,
        v2,
        mask_roi_pool=_pooler(14),
        mask_head=mask_rcnn.MaskRCNNHeads(WIDTH, [WIDTH], 1, nn.BatchNorm2d if v2 else None),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, CLASSES),
    )


def _keypoint_rcnn() -> nn.Module:
    return _rcnn(
        detection.KeypointRCNN,
        keypoint_roi_pool=_pooler(14),
        keypoint_head=keypoint_rcnn.KeypointRCNNHeads(WIDTH, [WIDTH]),
        keypoint_predictor=keypoint_rcnn.KeypointRCNNPredictor(WIDTH, KEYPOINTS),
    )


def _dense(kind: type, anchors: AnchorGenerator, head: nn.Module, width: int) -> nn.Module:
    backbone = _pyramid(range(2, 3), width, LastLevelP6P7(width, width))
    limits = {"detections_per_img": LIMIT, "topk_candidates": 50}
    model: nn.Module = kind(
        backbone, CLASSES, anchor_generator=anchors, head=head, **_RESIZING, **limits
    )
    return model


def _retinanet(v2: bool = False) -> nn.Module:
    norm = functools.partial(nn.GroupNorm, 4) if v2 else None
    head = retinanet.RetinaNetHead(WIDTH, 2 * len(_RATIOS), CLASSES, norm)
    return _dense(detection.RetinaNet, _anchors((16, 24), (32, 48), (64, 96)), head, WIDTH)


def _fcos() -> nn.Module:
    width = 64  # its head has 32 groups
    anchors = _anchors((8,), (16,), (32,), ratios=(1.0,))
    return _dense(detection.FCOS, anchors, fcos.FCOSHead(width, 1, CLASSES, num_convs=1), width)


class _LastStages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages, self.out_channels = _stages(5, WIDTH), [WIDTH] * 3

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = []
        for stage in self.stages:
            maps.append(x := stage(x))
        return OrderedDict((str(level), each) for level, each in enumerate(maps[-3:]))


def _ssd(lite: bool = False) -> nn.Module:
    anchors = DefaultBoxGenerator([[2]] * 3, steps=None if lite else [8, 16, 32])
    given = [WIDTH] * 3, anchors.num_anchors_per_location(), CLASSES
    head = ssdlite.SSDLiteHead(*given, nn.BatchNorm2d) if lite else ssd.SSDHead(*given)
    limits = {"detections_per_img": LIMIT, "topk_candidates": 30}
    model: nn.Module = ssd.SSD(_LastStages(), anchors, (96, 80), CLASSES, head=head, **limits)
    return model


def pictures(count: int, size: tuple[int, int] = SIZE) -> Tensor:
    """Blotches under noise, from 0 to 1, so that places differ at every scale."""
    blotches = nn.functional.interpolate(torch.rand(count, 3, 6, 8), size, mode="bilinear")
    return 0.7 * blotches + 0.3 * torch.rand(count, 3, *size)


def randomise(model: nn.Module, images: Tensor) -> nn.Module:
    """Gives weights under which each layer's outputs spread evenly about zero on these pictures.

    A fresh detector scores every box nearly alike, and most often below its threshold.
    """

    def standardise(spread: float, layer: Any, inputs: Any, output: Tensor) -> Tensor | None:
        if layer in done:
            return None
        done.add(layer)
        by_channel = output.transpose(0, 1).flatten(1)
        if layer.bias is not None and by_channel.shape[1] >= _FEWEST_FOR_A_MEAN:
            layer.bias -= by_channel.mean(1)
        gain = spread / layer.forward(*inputs).std()
        for parameter in layer.parameters():
            parameter *= gain
        standard: Tensor = layer.forward(*inputs)
        return standard

    done: set[nn.Module] = set()
    hooks = []
    with torch.no_grad():
        for name, layer in model.eval().named_modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                layer.reset_parameters()
                moves_anchors = name.endswith(("head.bbox_pred", "bbox_reg"))
                hook = functools.partial(standardise, 0.3 if moves_anchors else 1.0)
                hooks.append(layer.register_forward_hook(hook))
            elif isinstance(layer, nn.BatchNorm2d | nn.GroupNorm):
                layer.weight.uniform_(0.8, 1.2)
                layer.bias.normal_(0.2, 0.1)
        model(list(images))
    for each in hooks:
        each.remove()
    return model


def _loss(model: nn.Module, images: Tensor) -> Tensor:
    boxes = torch.tensor([[10.0, 8.0, 50.0, 44.0], [40.0, 20.0, 100.0, 70.0]])
    masks = torch.zeros(len(boxes), *SIZE, dtype=torch.uint8)
    masks[:, 20:50, 30:70] = 1
    inside = boxes[:, None, :2].lerp(boxes[:, None, 2:], torch.rand(len(boxes), KEYPOINTS, 2))
    target = {"boxes": boxes, "labels": torch.tensor([1, 2]), "masks": masks}
    target["keypoints"] = nn.functional.pad(inside, (0, 1), value=1.0)
    losses = model.train()(list(images), [target] * len(images))
    return torch.stack(list(losses.values())).sum()


MODELS: dict[str, Callable[[], nn.Module]] = {
    "Faster R-CNN": _rcnn,
    "Faster R-CNN v2": functools.partial(_rcnn, v2=True),
    "Faster R-CNN, MobileNet layout": _mobile_rcnn,
    "Mask R-CNN": _mask_rcnn,
    "Mask R-CNN v2": functools.partial(_mask_rcnn, v2=True),
    "Keypoint R-CNN": _keypoint_rcnn,
    "RetinaNet": _retinanet,
    "RetinaNet v2": functools.partial(_retinanet, v2=True),
    "FCOS": _fcos,
    "SSD": _ssd,
    "SSDlite": functools.partial(_ssd, lite=True),
}


def shrunken(name: str) -> tuple[Any, Tensor]:
    """A model and two pictures for it, which are the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        images = pictures(2)
        return randomise(MODELS[name](), images), images


def _subject(name: str) -> Subject:
    model, images = shrunken(name)
    return Subject(
        wrap=lambda: opgraft.deployable(model),
        args=(images[:1],),
        loss=lambda: _loss(model, images),
        dynamic_shapes={"images": {0: "batch"}},
        profile={"images": [(batch, 3, *SIZE) for batch in (1, 1, 4)]},
    )


FAMILIES: dict[str, Callable[[], Subject]] = {
    name: functools.partial(_subject, name) for name in MODELS
}
