"""The adapters of transformers' detectors."""
