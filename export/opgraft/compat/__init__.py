"""Drop-ins for other packages' compiled operators, and adapters for their models."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import mmcv

if TYPE_CHECKING:
    from . import detectors

__all__ = ["detectors", "mmcv"]


def __getattr__(name: str) -> object:
    if name == "detectors":  # which imports torch
        return import_module(".detectors", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
