"""ONNX files and their nodes: what export, the runners and the server share."""
