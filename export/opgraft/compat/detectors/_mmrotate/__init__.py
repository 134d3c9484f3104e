"""The adapters of mmrotate's detectors."""
