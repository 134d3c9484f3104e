"""The adapters of mmdetection's detectors."""

from . import dense_heads, detectors, guided_anchoring, proposals, queries, roi_heads, yolo

__all__ = [
    "dense_heads",
    "detectors",
    "guided_anchoring",
    "proposals",
    "queries",
    "roi_heads",
    "yolo",
]
