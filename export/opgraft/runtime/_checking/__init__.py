"""Judges an ONNX file or an engine against a reference, for `to_onnx`, `verify` and the builder.

Nothing here imports torch, and only one session is open at a time.
"""
