"""The TensorRT and TensorRT-RTX Python packages, their logs, and our plugins in them."""

import functools
import logging
import struct
from collections import deque
from pathlib import Path
from typing import Any

from .._errors import InputError, UnavailableError, require_module
from .._libraries import tensorrt_library
from .._native import DOMAIN, library

EXTRAS = {"tensorrt": "tensorrt", "tensorrt_rtx": "rtx"}

# The first bytes of an engine say which library built it.
_MAGIC = {b"ftrt": "tensorrt", b"vtrt": "tensorrt_rtx"}
_RTX_HEADER = struct.Struct("<16xQ")  # the size of the whole file

_log = logging.getLogger("opgraft.tensorrt")


class Backend:
    """One of the two packages, and its one logger: TensorRT keeps the first that it is given."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.trt = trt = require_module(name, EXTRAS[name])
        if name == "tensorrt" and int(trt.__version__.split(".")[0]) not in (10, 11):
            raise UnavailableError(f"expected TensorRT 10 or 11, found {trt.__version__}")
        errors: deque[str] = deque(maxlen=8)
        self._errors = errors

        class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.ERROR):
                    errors.append(" ".join(message.split()))
                _log.debug("%s", message)

        self.logger = Logger()

    def take_errors(self) -> str:
        """What TensorRT has reported since the last call, first cause first."""
        text = "; ".join(dict.fromkeys(self._errors))
        self._errors.clear()
        return text or "it gave no reason"

    def load_plugins(self) -> None:
        """Never call this on TensorRT-RTX: it aborts the process when it picks a plugin."""
        registry = self.trt.get_plugin_registry()
        op = next(iter(library().onnx_ops.values()))
        if registry.get_creator(op.onnx_type, str(op.version), DOMAIN) is None:
            self._errors.clear()  # looking for a creator that is not there counts as an error
            if registry.load_library(tensorrt_library()) is None:
                raise UnavailableError(f"TensorRT cannot load our plugins: {self.take_errors()}")


@functools.cache
def backend(name: str) -> Backend:
    return Backend(name)


def engine_backend(path: Path) -> str | None:
    """Which back end built this file, or None if it is no engine."""
    with path.open("rb") as file:
        header = file.read(_RTX_HEADER.size)
    name = _MAGIC.get(header[:4])
    if name and len(header) < _RTX_HEADER.size:
        raise InputError(f"{path} is truncated: it ends inside the engine's header")
    if name == "tensorrt_rtx" and (size := path.stat().st_size) < _RTX_HEADER.unpack(header)[0]:
        raise InputError(
            f"{path} is truncated: it has {size} of {_RTX_HEADER.unpack(header)[0]} bytes"
        )
    if name is None and path.suffix.lower() in (".engine", ".plan", ".trt"):
        raise InputError(f"{path} is not a TensorRT engine: it does not start like one")
    return name
