from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from .._errors import UnavailableError
from .._files import require_file
from ._console import Device, Json, Kernels, show


def _engine(path: Path, backend: str, device: str) -> dict[str, Any]:
    from ..runtime import load

    report: dict[str, Any] = {"path": path, "format": f"{backend} engine"}
    try:
        runner = load(path, device=device)
    except UnavailableError as error:
        return report | {"note": f"its inputs and outputs cannot be read: {error}"}
    return report | {"inputs": runner.inputs, "outputs": runner.outputs}


def _onnx(path: Path, device: str, kernels: str) -> dict[str, Any]:
    from ..runtime._load import onnx_device
    from ..runtime._model import graphs, interface, read_model
    from ..runtime._placement import place

    model = read_model(path)
    inputs, outputs = interface(model)
    try:
        target = "cuda" if onnx_device(device) else "cpu"
    except UnavailableError:  # the answer does not need the runtime
        target = "cuda" if device.startswith("cuda") else "cpu"
    in_ort, in_trt = place(model, kernels, target), place(model, "auto", "tensorrt")
    opsets = ", ".join(f"{opset.domain or 'opset'} {opset.version}" for opset in model.opset_import)
    return {
        "path": path,
        "format": f"ONNX, {opsets}",
        "inputs": inputs,
        "outputs": outputs,
        "operators": Counter(node.op_type for graph in graphs(model.graph) for node in graph.node),
        "device": target,
        "onnxruntime": in_ort,
        "tensorrt": in_trt,
    }


def inspect(
    model: Annotated[Path, typer.Argument(help="An ONNX file or an engine.")],
    device: Device = "auto",
    kernels: Kernels = "auto",
    as_json: Json = False,
) -> None:
    """Show a file's inputs and outputs, and how each opgraft node would run."""
    from ..runtime._tensorrt import engine_backend

    path = require_file(model)
    backend = engine_backend(path)
    report = _engine(path, backend, device) if backend else _onnx(path, device, kernels)
    lines = [f"{path}: {report['format']}"]
    for key, title in (
        ("inputs", "Inputs"),
        ("outputs", "Outputs"),
        ("onnxruntime", f"In ONNX Runtime on {report.get('device')}"),
        ("tensorrt", "In TensorRT"),
    ):
        if report.get(key):
            lines += [f"{title}:", *(f"  {item}" for item in report[key])]
    if "operators" in report:
        counts = report["operators"].most_common()
        lines.append("Operators: " + ", ".join(f"{count} {name}" for name, count in counts))
    if "note" in report:
        lines.append(f"Note: {report['note']}")
    show(report, as_json, "\n".join(lines))
