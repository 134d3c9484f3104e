"""The DETR family: each query gives a box and a logit for each class, and there is no NMS."""

import functools
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...._errors import InputError
from ...._onnx.pictures import Preparation
from .._adapters import register
from .._agreement import Detections
from .._detector import Detector
from .._tails import best_queries, padded, rows_at


def _preparation(processor: Any) -> Preparation:
    """A picture is stretched, as the graph has no pixel mask to say where padding starts.

    These models give a box as a share of the picture, and DETR takes padding for the picture's
    end. So a padded picture would get boxes that are too large.
    """
    scale = processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (0, 0, 0), (1, 1, 1)
    if processor.do_normalize:
        mean, std = tuple(processor.image_mean), tuple(processor.image_std)
    red, green, blue = (each / scale for each in mean)
    return Preparation("rgb", "stretch", (red, green, blue), scale, mean, std)


class _QueryDetector(Detector):
    """`processor` names the library's image processor, which has the model's own prediction."""

    def __init__(self, detector: Any, max_detections: int | None, processor: str) -> None:
        super().__init__(detector, max_detections)
        try:
            self._processor = getattr(import_module("transformers"), processor)()
        except ImportError as error:
            raise InputError(
                f"{type(detector).__name__} predicts with transformers' {processor}, which cannot "
                "be loaded; install torchvision and pillow"
            ) from error
        names = detector.config.id2label
        self.class_names = [names.get(label, str(label)) for label in range(len(names))]
        self.preparation = _preparation(self._processor)

    def _outputs(self, images: Tensor) -> Any:
        return self.detector(pixel_values=images, return_dict=True)

    def _boxes_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs, (height, width) = self._outputs(images), images.shape[2:]
        centres, sizes = outputs.pred_boxes.split(2, 2)
        extent = torch.cat([centres.new_full((1,), side) for side in (width, height)])
        corners = [(centres - sizes / 2) * extent, (centres + sizes / 2) * extent]
        return torch.cat(corners, 2), outputs.logits

    def predict(self, images: Tensor) -> list[Detections]:
        sizes = [tuple(images.shape[2:])] * len(images)
        results: list[Detections] = self._processor.post_process_object_detection(
            self._outputs(images), threshold=0, target_sizes=sizes
        )
        return results


class _SoftmaxDetector(_QueryDetector):
    """A query is one detection, of its best class. The last logit stands for no object."""

    def detect(self, images: Tensor) -> Detections:
        boxes, logits = self._boxes_and_logits(images)
        scores, labels = logits.softmax(2)[..., :-1].max(2)
        slots = self.max_detections or scores.shape[1]
        best, queries = scores.topk(min(slots, scores.shape[1]))
        return padded(rows_at(boxes, queries), best, rows_at(labels, queries), slots)


class _SigmoidDetector(_QueryDetector):
    """The best pairs of a query and a class: `limit` of them, or as many as there are queries."""

    def __init__(
        self, detector: Any, max_detections: int | None, processor: str, limit: int | None = None
    ) -> None:
        super().__init__(detector, max_detections, processor)
        self._limit = limit

    def detect(self, images: Tensor) -> Detections:
        boxes, logits = self._boxes_and_logits(images)
        limit = self._limit or logits.shape[1]
        return best_queries(boxes, logits.sigmoid(), self.max_detections or limit, limit)


class _RealTimeDetector(_SigmoidDetector):
    any_size = False  # the encoder's table of positions is made from plain integers


def _adapt(models: list[str], kind: type[_QueryDetector], **settings: Any) -> None:
    names = [f"transformers.{model}ForObjectDetection" for model in models]
    register(*names)(functools.partial(kind, **settings))


_adapt(["Detr"], _SoftmaxDetector, processor="DetrImageProcessor")
_adapt(["ConditionalDetr"], _SigmoidDetector, processor="ConditionalDetrImageProcessor", limit=100)
_adapt(
    ["DeformableDetr", "LwDetr"],
    _SigmoidDetector,
    processor="DeformableDetrImageProcessor",
    limit=100,
)
_adapt(["RTDetr", "RTDetrV2", "DFine"], _RealTimeDetector, processor="RTDetrImageProcessor")
_adapt(["RfDetr"], _SigmoidDetector, processor="RfDetrImageProcessor")
