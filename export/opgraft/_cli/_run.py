import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from .._errors import InputError
from .._files import publish, staging
from . import _flags
from ._console import Device, Json, Kernels, Tf32, show
from ._overwrites import protect, protect_model

_THRESHOLD = 0.3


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


def _summary(results: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    rows = [_describe(name, array) for name, array in results.items()]
    lines = [
        f"{row['name']}: {row['dtype']} {row['shape']}"
        + "".join(f", {key} {float(row[key]):.6g}" for key in ("min", "mean", "max") if key in row)
        for row in rows
    ]
    return {"outputs": rows}, "\n".join(lines)


def run(
    model: Annotated[Path, typer.Argument(help="An ONNX file or an engine.")],
    input: _flags.InputsOrPicture = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npz file for the model's outputs.")
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(help="A .png or .jpg file for the picture with its results.")
    ] = None,
    score_threshold: Annotated[
        float | None,
        typer.Option(help=f"The least score of a picture's detections. By default {_THRESHOLD}."),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="HEIGHTxWIDTH", help="The input size of a dynamic model."),
    ] = None,
    device: Device = "auto",
    kernels: Kernels = "auto",
    tf32: Tf32 = True,
    library: _flags.Libraries = None,
    as_json: Json = False,
) -> None:
    """Run an ONNX file or an engine on a picture, or on .npy or .npz inputs."""
    from ..runtime import load, run_picture
    from ..runtime._runner import check_names
    from ._picture_output import describe, drawing_format, save_drawing

    protect([*_flags.input_files(input), *(library or ())], output, draw)
    protect_model(model, output, draw)
    picture, chosen_size = _flags.picture(input), _flags.size(size)
    if not picture and (draw or size or score_threshold is not None):
        raise InputError("--draw, --score-threshold and --size need a picture as the --input")
    if draw:
        drawing_format(draw)
        protect([draw], output)
    arrays = {} if picture else _flags.arrays(input)
    runner = load(model, device=device, kernels=kernels, tf32=tf32, libraries=library or ())
    outputs: Mapping[str, Any]
    if picture:
        check_names("input", [picture[0]], runner.inputs)
        threshold = _THRESHOLD if score_threshold is None else score_threshold
        found = run_picture(runner, picture[1], score_threshold=threshold, size=chosen_size)
        outputs, (report, text) = found.outputs, describe(found, threshold)
        if draw:
            save_drawing(found, draw)
    else:
        outputs = runner.run(arrays)
        report, text = _summary(outputs)
    if output:
        _save(outputs, output)
    show(report, as_json, text)
