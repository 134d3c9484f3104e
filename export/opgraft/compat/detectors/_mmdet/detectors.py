"""Whole detectors: the data preprocessor, the features, and each stage's adapter."""

from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from ...._errors import InputError
from ...._onnx.pictures import Preparation
from ....runtime._masks import paste_masks
from .._adapters import adapter_for, register
from .._agreement import Detections
from .._detector import Detector
from .._tails import with_slots
from .common import Size, require_greedy_nms, view_of
from .queries import run_transformer
from .roi_heads import require_known_parts
from .swin import windows_of_any_batch


@register("mmdet.DetDataPreprocessor", "mmengine.ImgDataPreprocessor", part="preprocessor")
def _normalised(preprocessor: Any, images: Tensor) -> Tensor:
    if preprocessor._channel_conversion:
        images = images[:, [2, 1, 0]]
    if preprocessor._enable_normalize:
        images = (images - preprocessor.mean) / preprocessor.std
    step = preprocessor.pad_size_divisor
    below, right = ((size + step - 1) // step * step - size for size in images.shape[2:])
    if type(below) is type(right) is int and below == right == 0:
        return images
    return torch.nn.functional.pad(images, (0, right, 0, below), value=preprocessor.pad_value)


@register("mmengine.BaseDataPreprocessor", part="preprocessor")
def _unchanged(preprocessor: Any, images: Tensor) -> Tensor:
    return images


def _padding(preprocessor: Any) -> tuple[float, float, float]:
    """The colour of the preprocessor's padding, which it adds after it has normalised."""
    color = torch.full((3,), float(getattr(preprocessor, "pad_value", 0)))
    if hasattr(preprocessor, "mean"):
        color = color * preprocessor.std.flatten().cpu() + preprocessor.mean.flatten().cpu()
    flipped = getattr(preprocessor, "_channel_conversion", False)
    blue, green, red = (color.flip(0) if flipped else color).tolist()
    return blue, green, red


class _Detector(Detector):
    def __init__(self, detector: Any, max_detections: int | None) -> None:
        super().__init__(detector, max_detections)
        require_greedy_nms(detector.test_cfg)
        self._preprocess = adapter_for(detector.data_preprocessor, "preprocessor")
        self.class_names = (getattr(detector, "dataset_meta", None) or {}).get("classes")
        self.preparation = Preparation("bgr", pad_value=_padding(detector.data_preprocessor))

    def _from_features(self, features: Any, size: Size) -> Detections:
        raise NotImplementedError

    def _predictor(self) -> Any:
        return self.detector

    def detect(self, images: Tensor) -> Detections:
        prepared = self._preprocess(self.detector.data_preprocessor, images)
        with windows_of_any_batch(self.detector):
            features = self.detector.extract_feat(prepared)
        found = self._from_features(features, (images.shape[2], images.shape[3]))
        return with_slots(found, self.max_detections)

    def predict(self, images: Tensor) -> list[Detections]:
        size, results = tuple(images.shape[2:]), []
        for image in images:  # one at a time, as guided anchoring demands
            sample = DetDataSample(
                metainfo={"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)}
            )
            data = self.detector.data_preprocessor({"inputs": [image], "data_samples": [sample]})
            found = (
                self._predictor().predict(data["inputs"], data["data_samples"])[0].pred_instances
            )
            results.append(
                {
                    "boxes": get_box_tensor(found.bboxes),
                    "scores": found.scores,
                    "labels": found.labels,
                }
                | ({"masks": found.masks} if "masks" in found else {})
            )
        return results


@register("mmdet.SingleStageDetector", replaces=["predict"])
class _OneStage(_Detector):
    def __init__(self, detector: Any, max_detections: int | None) -> None:
        self._head = adapter_for(detector.bbox_head, "head")
        super().__init__(detector, max_detections)

    def _from_features(self, features: Any, size: Size) -> Detections:
        found: Detections = self._head(self.detector.bbox_head, features, size, self.max_detections)
        return found

    def _predictor(self) -> Any:
        """mmdet 3.3 reads a head's loss_cls to predict, and SSD's head has none."""
        head = self.detector.bbox_head
        return view_of(
            self.detector, bbox_head=view_of(head, loss_cls=getattr(head, "loss_cls", None))
        )


@register("mmdet.TwoStageDetector", replaces=["predict"])
class _TwoStage(_Detector):
    def __init__(self, detector: Any, max_detections: int | None) -> None:
        if not detector.with_rpn:
            raise InputError(f"{type(detector).__name__} has no rpn_head to make its proposals")
        self._propose = adapter_for(detector.rpn_head, "head")
        self._second_stage = adapter_for(detector.roi_head, "RoI head")
        require_known_parts(detector.roi_head)
        super().__init__(detector, max_detections)

    def _from_features(self, features: Any, size: Size) -> Detections:
        proposed = self._propose(self.detector.rpn_head, features, size, None)
        found: Detections = self._second_stage(
            self.detector.roi_head, features, proposed, size, self.max_detections
        )
        return found

    def paste(self, masks: Tensor, boxes: Tensor, size: Size) -> Tensor:
        threshold = self.detector.roi_head.test_cfg.mask_thr_binary
        return torch.from_numpy(paste_masks(masks.cpu(), boxes.cpu(), size, threshold)).to(
            masks.device
        )


@register("mmdet.DetectionTransformer", replaces=["predict"])
class _Transformer(_Detector):
    def __init__(self, detector: Any, max_detections: int | None) -> None:
        self._head = adapter_for(detector.bbox_head, "query head")
        super().__init__(detector, max_detections)

    def _from_features(self, features: Any, size: Size) -> Detections:
        step = getattr(self.detector.data_preprocessor, "pad_size_divisor", 1)
        if step > 1 and (size[0] % step or size[1] % step):
            raise InputError(
                f"expected a height and a width that are multiples of {step}, got {size}"
            )
        inputs = run_transformer(self.detector, features, size)
        found: Detections = self._head(self.detector.bbox_head, inputs, size, self.max_detections)
        return found
