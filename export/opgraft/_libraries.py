"""Where the compiled libraries are."""

import os
import sys

from ._errors import UnavailableError


def _find(name: str, fix: str) -> str:
    # An editable install keeps the libraries in a second folder of the package.
    for folder in sys.modules["opgraft"].__path__:
        path = os.path.join(folder, "_lib", name)
        if os.path.isfile(path):
            return path
    raise UnavailableError(f"this install of opgraft has no {name}; {fix}")


def core_library() -> str:
    return _find("libopgraft.so", "install the package with pip, which builds it")


def onnxruntime_library() -> str:
    """The path to give `SessionOptions.register_custom_ops_library`."""
    return _find(
        "libopgraft_ort.so",
        "reinstall it with ONNXRUNTIME_ROOT naming a folder that has ONNX Runtime's headers",
    )


def tensorrt_library() -> str:
    """The path to give TensorRT's `load_library`, trtexec or Triton."""
    return _find(
        "libopgraft_trt.so",
        "reinstall it with nvcc on PATH and TENSORRT_ROOT naming a folder that has TensorRT's "
        "include/",
    )
