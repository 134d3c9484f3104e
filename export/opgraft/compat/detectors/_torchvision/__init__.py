"""The adapters of torchvision's detectors."""
