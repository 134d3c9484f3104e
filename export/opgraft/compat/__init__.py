"""Drop-ins for other packages' compiled operators."""

from . import mmcv

__all__ = ["mmcv"]
