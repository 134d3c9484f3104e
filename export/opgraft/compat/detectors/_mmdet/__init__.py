"""The adapters of mmdet's detectors."""
