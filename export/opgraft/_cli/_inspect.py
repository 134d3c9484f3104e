from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from .._errors import UnavailableError
from .._files import require_file
from . import _flags
from ._console import Device, Json, Kernels, show


def _engine(path: Path, backend: str, device: str, libraries: list[Path]) -> dict[str, Any]:
    from ..runtime import load

    report: dict[str, Any] = {"path": path, "format": f"{backend} engine"}
    try:
        runner = load(path, device=device, libraries=libraries)
    except UnavailableError as error:
        return report | {"note": f"its inputs and outputs cannot be read: {error}"}
    return report | {"inputs": runner.inputs, "outputs": runner.outputs}


@dataclass(frozen=True)
class _Extension:
    package: str
    domain: str
    problem: str

    def __str__(self) -> str:
        state = f"{self.problem}, so its nodes run as their bodies" if self.problem else "installed"
        return f"{self.package} (domain {self.domain}): {state}"


def _extension(domain: str, package: str) -> _Extension:
    from .._registry import library_of

    try:
        library_of(package)
    except UnavailableError as error:
        return _Extension(package, domain, str(error))
    return _Extension(package, domain, "")


def _onnx(path: Path, device: str, kernels: str) -> dict[str, Any]:
    from .._onnx.model import extensions_in, graphs, interface, read_model
    from ..runtime._load import onnx_device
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
        "extensions": [_extension(*each) for each in extensions_in(model).items()],
        "device": target,
        "onnxruntime": in_ort,
        "tensorrt": in_trt,
    }


def inspect(
    model: Annotated[Path, typer.Argument(help="An ONNX file or an engine.")],
    device: Device = "auto",
    kernels: Kernels = "auto",
    library: _flags.Libraries = None,
    as_json: Json = False,
) -> None:
    """Show a file's inputs and outputs, and how each opgraft node would run."""
    from ..runtime._tensorrt import engine_backend

    path = require_file(model)
    backend = engine_backend(path)
    report = (
        _engine(path, backend, device, library or []) if backend else _onnx(path, device, kernels)
    )
    lines = [f"{path}: {report['format']}"]
    for key, title in (
        ("inputs", "Inputs"),
        ("outputs", "Outputs"),
        ("extensions", "Extensions"),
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
