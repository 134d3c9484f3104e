"""The adapters of torchvision's detectors."""

from . import one_stage, two_stage  # noqa: F401  (importing them registers them)
