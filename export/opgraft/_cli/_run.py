import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from .._files import publish, staging
from . import _flags
from ._console import Device, Json, Kernels, Tf32, show
from ._overwrites import protect, protect_model


def _save(results: Mapping[str, Any], target: Path) -> None:
    """As numpy.savez does, which cannot take outputs named like its own arguments."""
    import numpy as np

    with staging(target) as folder:
        with zipfile.ZipFile(folder / target.name, "w") as archive:
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array)
        publish(folder / target.name, target)


def _describe(name: str, array: Any) -> dict[str, Any]:
    values = array.astype("float64")
    row: dict[str, Any] = {"name": name, "dtype": str(array.dtype), "shape": list(array.shape)}
    for figure in ("min", "mean", "max") if array.size else ():
        value = float(getattr(values, figure)())
        row[figure] = value if math.isfinite(value) else str(value)  # JSON has no NaN
    return row


def run(
    model: Annotated[Path, typer.Argument(help="An ONNX file or an engine.")],
    input: _flags.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npz file for the results.")
    ] = None,
    device: Device = "auto",
    kernels: Kernels = "auto",
    tf32: Tf32 = True,
    library: _flags.Libraries = None,
    as_json: Json = False,
) -> None:
    """Run an ONNX file or an engine on .npy or .npz inputs."""
    from ..runtime import load

    protect([*_flags.input_files(input), *(library or ())], output)
    protect_model(model, output)
    arrays = _flags.arrays(input)
    results = load(model, device=device, kernels=kernels, tf32=tf32, libraries=library or ()).run(
        arrays
    )
    if output:
        _save(results, output)
    rows = [_describe(name, array) for name, array in results.items()]
    lines = [
        f"{row['name']}: {row['dtype']} {row['shape']}"
        + "".join(f", {key} {float(row[key]):.6g}" for key in ("min", "mean", "max") if key in row)
        for row in rows
    ]
    show({"outputs": rows}, as_json, "\n".join(lines))
