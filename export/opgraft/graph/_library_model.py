"""A module that stands for another library's model, and that an export asks more of."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from .._onnx.pictures import CLASS_NAMES, PREPARATION, Preparation


class LibraryModel(torch.nn.Module):
    """Set `class_names` or `preparation` before the export to change what the file records."""

    class_names: Sequence[str] | None = None
    preparation: Preparation | None = None
    any_size = True
    """False where it is known that only the batch can be dynamic."""

    def check_against_library(self, images: Tensor) -> str:
        """Raises `VerificationError` unless the library predicts the same. Gives a note."""
        raise NotImplementedError

    def file_metadata(self) -> dict[str, str]:
        metadata = {PREPARATION: self.preparation.to_json()} if self.preparation else {}
        if self.class_names is not None:
            metadata[CLASS_NAMES] = json.dumps(list(map(str, self.class_names)))
        return metadata
