"""The adapters of transformers' detectors."""

from . import _queries  # noqa: F401  (registers them)
