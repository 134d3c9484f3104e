"""One config of each family in mmdetection and mmrotate. It needs `make .venv/openmmlab`."""

import collections.abc
import copy
import functools
import re
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import opgraft

from .mmdet_configs import configs, shrink
from .subject import Subject

opgraft.compat.mmcv.install()

import mmdet.models  # noqa: E402
from mmdet.structures import DetDataSample  # noqa: E402
from mmdet.structures.bbox import HorizontalBoxes  # noqa: E402
from mmdet.structures.mask import BitmapMasks  # noqa: E402
from mmengine import MODELS, Config, MessageHub, init_default_scope  # noqa: E402
from mmengine.structures import InstanceData, PixelData  # noqa: E402

# mmrotate's one release for mmdet 3 asserts a version up to 3.1, and predates Python 3.10.
collections.Sequence = collections.abc.Sequence
with mock.patch.object(mmdet, "__version__", "3.1.0"):
    import mmrotate.models

# One block in each stage of the ResNets, whose configs give only a depth.
for _backbone in [*vars(mmdet.models.backbones).values(), mmrotate.models.backbones.ReResNet]:
    if isinstance(_table := getattr(_backbone, "arch_settings", None), dict):
        for _depth in _table.keys() & {18, 34, 50, 101, 152, 200}:
            _table[_depth] = (_table[_depth][0], (1,) * len(_table[_depth][1]))

# A pyramid that is merged by pooling needs every level to divide evenly.
_SIZES = {"ssd": (320, 320), "nas_fpn": (128, 256), "fpg": (128, 256), "nas_fcos": (128, 256)}
_SIZES["sasm_reppoints"] = (384, 384)  # its assigner takes nine points of each level
_USUAL_SIZE = (128, 192)
_LAYERS = (torch.nn.Conv2d, torch.nn.ConvTranspose2d, torch.nn.Linear)


def pictures(batch: int, size: tuple[int, int]) -> Tensor:
    """Smooth blobs with some grain, from 0 to 255."""
    blobs = torch.nn.functional.interpolate(torch.rand(batch, 3, 6, 8), size, mode="bicubic")
    return (blobs * 255 + torch.randn(blobs.shape) * 10).clamp(0, 255)


def _sample(index: int, size: tuple[int, int], config: Any) -> Any:
    boxes = torch.tensor([[10.0, 14, 58, 50], [50, 40, 118, 116], [16, 76, 44, 110]]) + 3 * index
    masks = np.zeros((3, *size), np.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes.int().tolist(), strict=True):
        mask[y1:y2, x1:x2] = 1
    truth = HorizontalBoxes(boxes)
    if config.default_scope == "mmrotate":
        kinds = re.findall(r"'gt_bboxes': '(\wbox)'", str(config.train_dataloader))
        truth = truth.convert_to("rbox")
        truth.tensor[:, 4] = torch.tensor([0.3, -0.5, 0.1])
        truth = truth.convert_to(kinds[-1] if kinds else "qbox")
    border = np.array([0, size[0], 0, size[1]], np.float32)
    about = {"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0), "border": border}
    sample = DetDataSample(metainfo=about | {"img_id": index, "flip": False})
    sample.gt_instances = InstanceData(bboxes=truth, labels=torch.zeros(3, dtype=torch.long))
    sample.ignored_instances = sample.gt_instances[:0]
    if config.model.type == "FastRCNN":
        sample.proposals = InstanceData(bboxes=boxes + 1, scores=torch.ones(3))
    if re.search("mask_head|panoptic|RTMDetIns", str(config.model)):
        sample.gt_instances.masks = BitmapMasks(masks, *size)
        stuff = np.where(masks.any(0), 0, 85).astype(np.uint8)
        sample.gt_sem_seg = PixelData(sem_seg=torch.from_numpy(stuff)[None])
    return sample


def _loss(config: Any, size: tuple[int, int]) -> Tensor:
    model = MODELS.build(copy.deepcopy(config.model))
    model.init_weights()
    MessageHub.get_current_instance().update_info_dict({"iter": 100, "epoch": 5})
    samples = [_sample(index, size, config) for index in range(2)]
    data = {"inputs": list(pictures(2, size).byte()), "data_samples": samples}
    model.train()  # a distilling detector's gives None
    return model.parse_losses(model(**model.data_preprocessor(data, True), mode="loss"))[0]


@torch.no_grad()
def _enliven(model: Any, images: Tensor) -> None:
    """Draws new weights that give each layer outputs of about 1, so that much is detected."""
    hooks, gains = {}, {}

    def rescale(layer: Any, inputs: Any, output: Tensor) -> Tensor:
        hooks.pop(layer).remove()
        spread = output.square().mean().sqrt().clamp(min=1e-3) / gains[layer]
        # A convolution that standardises its weights, as in DetectoRS, has its scale in a buffer.
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            tensor /= spread
        return output / spread

    for name, module in model.named_modules():
        if isinstance(module, _LAYERS):
            gains[module] = 2 if name.endswith("fc_cls") else 1  # for a softmax over many classes
            torch.nn.init.kaiming_normal_(module.weight)
            if module.bias is not None:
                module.bias.normal_(0, 0.1)
            hooks[module] = module.register_forward_hook(rescale)
        elif isinstance(module, torch.nn.BatchNorm2d | torch.nn.GroupNorm) and module.affine:
            module.weight.uniform_(0.7, 1.3)
            module.bias.normal_(0.3, 0.1)
    try:
        opgraft.deployable(model)(images)
    finally:
        for hook in hooks.values():
            hook.remove()


def subject(file: Path) -> Subject:
    config = Config.fromfile(file)
    init_default_scope(config.default_scope)
    if "detector" in config.model:  # a teacher and a student, which are the same detector
        config.model = config.model.detector
    if isinstance(teacher := config.model.get("teacher_config"), str):
        config.model.teacher_config = {"model": Config.fromfile(file.parents[2] / teacher).model}
    shrink(config.model)
    size = _SIZES.get(file.parent.name, _USUAL_SIZE)
    images = pictures(1, size)

    def wrap() -> torch.nn.Module:
        model = MODELS.build(copy.deepcopy(config.model))
        model.init_weights()
        model.eval()
        _enliven(model, images)
        return opgraft.deployable(model)

    loss = functools.partial(_loss, config, size)
    if file.parent.name == "tood":  # whose head loops over the batch
        return Subject(wrap, (images,), loss)
    profile = {"images": [(batch, 3, *size) for batch in (1, 1, 2)]}
    return Subject(wrap, (images,), loss, ({0: "batch"},), profile)


FAMILIES = {name: functools.partial(subject, file) for name, file in configs().items()}
