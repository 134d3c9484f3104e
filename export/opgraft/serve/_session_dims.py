"""The output shapes that an ONNX Runtime session reports, which may say more than the file does."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._errors import OpgraftError, summary
from .._onnx.model import read_model
from ..runtime._checking.rounding import narrowest, widened
from ..runtime._checking.skeleton import Skeleton
from ..runtime._onnx_runner import onnxruntime, register_libraries
from ..runtime._placement import onnxruntime_libraries

_FATAL_ONLY = 4  # errors come as exceptions, and need not be printed as well


def output_dims(path: Path, libraries: Sequence[Path]) -> dict[str, list[int]]:
    """By name, with -1 for a dynamic size. The file is loaded as Triton does, but on the CPU."""
    ort, model = onnxruntime(), read_model(path)
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    register_libraries(options, onnxruntime_libraries(model, libraries))
    is_bfloat16 = narrowest(model) == "bfloat16"
    del model
    with tempfile.TemporaryDirectory() as folder:
        if is_bfloat16:  # the CPU provider lacks those operators
            path = widened(Skeleton.read(path, Path(folder))).save()
        try:
            session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise OpgraftError(f"ONNX Runtime cannot load it here ({summary(error)})") from error
        return {
            output.name: [size if isinstance(size, int) else -1 for size in output.shape]
            for output in session.get_outputs()
        }
