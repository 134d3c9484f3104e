"""An OpenMMLab config as the source of an export."""

import logging
import os
import sys
from pathlib import Path

from .._errors import InputError
from .._files import require_distinct
from ..compat import openmmlab
from ..compat.openmmlab._datasets import usual_size
from ..graph._library_model import LibraryModel
from ..runtime._pictures import Size
from ._checkpoint import load_checkpoint

SUFFIXES = (".py", ".json", ".yaml", ".yml")

_log = logging.getLogger("opgraft")


def load_config(
    path: Path, output: Path, checkpoint: Path | None, key: str | None, max_detections: int | None
) -> tuple[LibraryModel, Size | None]:
    """Gives the model, and the size that its test pipeline gives pictures."""
    require_distinct(path, output)
    # mmengine does not list the bases that it reads, but takes none with another suffix.
    if any(name.lower().endswith(SUFFIXES) for name in (output.name, os.path.realpath(output))):
        raise InputError(f"the output {output} might overwrite a base of {path}; name it .onnx")
    sys.path += [str(Path.cwd()), str(path.resolve().parent)]  # for its custom_imports
    config = openmmlab.read_config(path)
    _log.info("Building the model")
    model = openmmlab.build_model(config, initialize=checkpoint is None)
    meta = load_checkpoint(model, checkpoint, key) if checkpoint else {}
    wrapped = openmmlab.exportable(model, config, meta=meta, max_detections=max_detections)
    if checkpoint is None:
        _log.warning("there is no --checkpoint, so the weights are random")
    return wrapped, usual_size(config) if wrapped.preparation else None
