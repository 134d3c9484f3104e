from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from .._errors import UnavailableError
from .._files import require_file
from . import _flags
from ._console import Device, Json, Kernels, show

_NAMES_SHOWN = 10


def _recorded(metadata: Mapping[str, str]) -> dict[str, Any]:
    from ..runtime import class_names_in, preparation_in

    return {"class_names": class_names_in(metadata), "preparation": preparation_in(metadata)}


def _spelled(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelled, value))})"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _recorded_lines(report: Mapping[str, Any]) -> list[str]:
    from ..runtime._drawing import printable

    lines = []
    if preparation := report.get("preparation"):
        fields = (f"{name} {_spelled(value)}" for name, value in asdict(preparation).items())
        lines.append(f"Preparation: {', '.join(fields)}")
    if names := report.get("class_names"):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"Classes: {printable(', '.join(names[:_NAMES_SHOWN]))}{more}")
    return lines


def _engine(path: Path, backend: str, device: str, libraries: list[Path]) -> dict[str, Any]:
    from ..runtime import load

    report: dict[str, Any] = {"path": path, "format": f"{backend} engine"}
    try:
        runner = load(path, device=device, libraries=libraries)
    except UnavailableError as error:
        return report | {"note": f"its inputs and outputs cannot be read: {error}"}
    return (
        report | {"inputs": runner.inputs, "outputs": runner.outputs} | _recorded(runner.metadata)
    )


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
    from .._onnx.model import extensions_in, graphs, interface, metadata_of, read_model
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
        **_recorded(metadata_of(model)),
    }


def inspect(
    model: Annotated[Path, typer.Argument(help="An ONNX file or an engine.")],
    device: Device = "auto",
    kernels: Kernels = "auto",
    library: _flags.Libraries = None,
    as_json: Json = False,
) -> None:
    """Show a file's inputs, outputs and classes, and how each opgraft node would run."""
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
    lines += _recorded_lines(report)
    if "operators" in report:
        counts = report["operators"].most_common()
        lines.append("Operators: " + ", ".join(f"{count} {name}" for name, count in counts))
    if "note" in report:
        lines.append(f"Note: {report['note']}")
    show(report, as_json, "\n".join(lines))
