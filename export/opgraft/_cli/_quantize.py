from pathlib import Path
from typing import Annotated

import typer

from ._console import Json, progress, show


def quantize(
    model: Annotated[Path, typer.Argument(help="A float32 ONNX file.")],
    data: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Samples, as .npy, .npz, JPEG or PNG files.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LAYER",
            help="A layer, module or pattern to leave in floating point. It may be repeated.",
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(help="Leave the costliest layers until the relative L2 error is within this."),
    ] = None,
    rank: Annotated[bool, typer.Option(help="Measure each layer's cost.")] = True,
    as_json: Json = False,
) -> None:
    """Write an INT8 file that ONNX Runtime runs and TensorRT builds."""
    with progress():
        from .. import graph

        report = graph.quantize(
            model, output, data, keep=keep or (), tolerance=tolerance, rank=rank
        )
    show(report, as_json)
