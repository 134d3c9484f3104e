"""mmsegmentation's models."""

from typing import Any

import torch
from torch import Tensor

from ..._errors import InputError, VerificationError
from ..._onnx.pictures import Preparation
from ...graph._capture import in_eval_mode
from ...graph._library_model import LibraryModel
from ...graph._reference import as_reference
from ._guards import from_library, require_close, require_like
from ._libraries import import_library

_REPLACED = (
    "test_step",
    "forward",
    "predict",
    "inference",
    "whole_inference",
    "postprocess_result",
)
_TIED_SHARE = 1e-3  # of the pixels, whose label rounding may decide


class Segmenter(LibraryModel):
    """Takes BGR `images` [B, 3, H, W] from 0 to 255, and gives an int64 `label_map` [B, H, W]."""

    def __init__(self, segmenter: Any) -> None:
        super().__init__()
        models = import_library("mmseg", "models")
        self.segmenter: Any = segmenter
        self.training = segmenter.training
        steps = self.segmenter.data_preprocessor
        require_like("segmenter", segmenter, models.EncoderDecoder, _REPLACED)
        require_like("data preprocessor", steps, models.SegDataPreProcessor, ["forward"])
        if (mode := (self.segmenter.test_cfg or {}).get("mode")) != "whole":
            raise InputError(
                f"expected the segmenter's test_cfg to have mode='whole', got {mode!r}; opgraft "
                "does not export sliding windows, so set that mode to segment a picture at once"
            )
        padding = torch.full((3,), float(steps.pad_val))
        if hasattr(steps, "mean"):  # the library pads after it has normalised
            padding = padding * steps.std.flatten().cpu() + steps.mean.flatten().cpu()
        blue, green, red = (padding.flip(0) if steps.channel_conversion else padding).tolist()
        self.preparation = Preparation("bgr", "pad", (blue, green, red))

    def _preprocessed(self, images: Tensor) -> Tensor:
        steps = self.segmenter.data_preprocessor
        if steps.channel_conversion and images.shape[1] == 3:
            images = images[:, [2, 1, 0]]
        if hasattr(steps, "mean"):
            images = (images - steps.mean) / steps.std
        (height, width), padding = images.shape[2:], steps.test_cfg or {}
        if size := padding.get("size"):
            down, across = torch.sym_max(size[-2] - height, 0), torch.sym_max(size[-1] - width, 0)
        elif divisor := padding.get("size_divisor"):
            down, across = ((n + divisor - 1) // divisor * divisor - n for n in (height, width))
        else:
            return images
        return torch.nn.functional.pad(images, (0, across, 0, down), value=steps.pad_val)

    def logits(self, images: Tensor) -> Tensor:
        """[B, classes, H, W]."""
        if images.dim() != 4 or not images.is_floating_point():
            raise InputError(
                "expected floating-point images of shape [B, 3, H, W], "
                f"got {images.dtype} {list(images.shape)}"
            )
        inputs = self._preprocessed(images)
        sizes = dict.fromkeys(("img_shape", "pad_shape", "ori_shape"), tuple(inputs.shape[2:]))
        with in_eval_mode(self.segmenter):
            logits: Tensor = self.segmenter.encode_decode(inputs, [sizes])
        if self.segmenter.data_preprocessor.test_cfg:
            return logits.narrow(2, 0, images.shape[2]).narrow(3, 0, images.shape[3])
        return logits

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        logits = self.logits(images)
        if logits.shape[1] > 1:
            return {"label_map": logits.argmax(1)}
        return {"label_map": (logits[:, 0].sigmoid() > self.segmenter.decode_head.threshold).long()}

    def check_against_library(self, images: Tensor) -> str:
        sample, size = import_library("mmseg", "structures").SegDataSample, tuple(images.shape[2:])
        samples = [sample(metainfo={"img_shape": size, "ori_shape": size}) for _ in images]
        batch = {"inputs": list(images.clone()), "data_samples": samples}
        with as_reference(self), in_eval_mode(self):
            results = from_library(lambda: self.segmenter.test_step(batch))
            logits, labels = self.logits(images), self(images)["label_map"]
        theirs = torch.stack([result.seg_logits.data for result in results])
        require_close("logits", logits if logits.shape[1] > 1 else logits.sigmoid(), theirs)
        wrong = int((labels != torch.cat([result.pred_sem_seg.data for result in results])).sum())
        if wrong > _TIED_SHARE * labels.numel():
            raise VerificationError(f"{wrong} labels differ from the library's own prediction")
        note = f"the labels agree with the library's own prediction at images {list(images.shape)}"
        if labels.min() == labels.max():
            return f"{note}, but all are the same; a real picture as the example checks more"
        return note
