from pathlib import Path
from typing import Annotated

import typer

from . import _flags
from ._console import Json, progress, show
from ._overwrites import protect


def convert(
    model: Annotated[Path, typer.Argument(help="An ONNX file from any exporter.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    as_json: Json = False,
    rewrite: Annotated[bool, typer.Option(help="Find our operators among standard nodes.")] = True,
    precision: Annotated[
        str | None, typer.Option(metavar="fp16|bf16", help="Compute in 16 bits.")
    ] = None,
    verify: Annotated[bool, typer.Option(help="Run the new file against the original.")] = True,
    input: _flags.Inputs = None,
    opt_shapes: _flags.OptShapes = None,
    tolerance: Annotated[float | None, typer.Option(help="The relative L2 error allowed.")] = None,
    library: _flags.Libraries = None,
) -> None:
    """Replace a file's custom nodes, and make it run our kernels."""
    protect(_flags.input_files(input), output)
    with progress():
        from ..graph import convert_onnx

        report = convert_onnx(
            model,
            output,
            rewrite=rewrite,
            precision=precision,
            verify=verify,
            inputs=_flags.arrays(input),
            shapes=_flags.shapes("--shapes", opt_shapes),
            tolerance=tolerance,
            libraries=library or (),
        )
    show(report, as_json)
