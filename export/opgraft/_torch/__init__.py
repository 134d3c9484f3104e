"""The PyTorch adapter, and what operators' functions share."""

from .._errors import require_module

require_module("torch", "export")
