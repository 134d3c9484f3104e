"""What every library's adapter makes."""

from typing import Any

import torch
from torch import Tensor

from ..._errors import InputError, OpgraftError, VerificationError, summary
from ...graph._capture import in_eval_mode
from ...graph._library_model import LibraryModel
from ...graph._reference import as_reference
from ...runtime._masks import paste_masks
from ._agreement import Detections, disagreement

# Rounding can decide a near tie either way, so a disagreement counts only if it outlasts this much
# noise, as a share of the example's spread. A wrong adapter does.
_NOISE = (0.0, 0.01, 0.02, 0.03)


class Detector(LibraryModel):
    """A detector with results of a fixed size. An adapter subclasses it.

    A subclass writes `detect` and `predict`. Set `class_names` or `preparation` before an export to
    change what the file records.

    Args:
        detector: The library's detector.
        max_detections: The number of slots, or None for the model's own limit.
    """

    def __init__(self, detector: torch.nn.Module, max_detections: int | None = None) -> None:
        super().__init__()
        self.detector: Any = detector
        self.max_detections = max_detections
        self.training = detector.training

    def detect(self, images: Tensor) -> Detections:
        """The batch's padded results. No shape in it may depend on the values of `images`."""
        raise NotImplementedError

    def predict(self, images: Tensor) -> list[Detections]:
        """The library's own results for each image, with masks as pasted booleans."""
        raise NotImplementedError

    def paste(self, masks: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
        """One image's masks, pasted as the library does it."""
        return torch.from_numpy(paste_masks(masks.cpu(), boxes.cpu(), size)).to(masks.device)

    def forward(self, images: Tensor) -> Detections:
        if images.dim() != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise InputError(
                "expected floating-point images of shape [B, 3, H, W], "
                f"got {images.dtype} {list(images.shape)}"
            )
        with in_eval_mode(self.detector):
            return self.detect(images)

    def _own_results(self, images: Tensor) -> list[Detections]:
        padded, results = self(images), []
        for image, count in enumerate(padded.pop("count").tolist()):
            own = {name: tensor[image, :count] for name, tensor in padded.items()}
            if "masks" in own:
                size = images.shape[2], images.shape[3]
                own["masks"] = self.paste(own["masks"], own["boxes"], size)
            results.append(own)
        return results

    def _library_results(self, images: Tensor) -> list[Detections]:
        try:
            with in_eval_mode(self.detector):
                return self.predict(images.clone())
        except Exception as error:  # the library's code may raise anything
            raise OpgraftError(f"the library's own prediction fails: {summary(error)}") from error

    def check_against_library(self, images: Tensor) -> str:
        generator, faults = torch.Generator().manual_seed(0), []
        where = f"at images {list(images.shape)}"
        for share in _NOISE:
            noise = torch.randn(images.shape, generator=generator).to(images)
            tried = images + noise * share * images.std()
            with as_reference(self):
                pairs = list(
                    zip(self._own_results(tried), self._library_results(tried), strict=True)
                )
            found = sum(len(own["scores"]) for own, _ in pairs)
            if fault := next(
                filter(None, (disagreement(*p, self.max_detections) for p in pairs)), ""
            ):
                faults.append(fault)
            elif found:
                noisy = ", once a little noise had parted a near tie" if faults else ""
                return f"{found} detections agree with the library's own prediction {where}{noisy}"
            elif not faults:
                return (
                    f"the model detects nothing {where}, so its boxes were not checked; give a "
                    "picture with objects in it as the example"
                )
        raise VerificationError(
            f"the adapter of {type(self.detector).__name__} differs from the library's own "
            f"prediction {where}: {faults[0]}"
        )
