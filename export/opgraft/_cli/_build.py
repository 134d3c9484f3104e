from pathlib import Path
from typing import Annotated

import typer

from .._errors import InputError
from . import _flags
from ._console import Json, Kernels, Tf32, progress, show

_FORM = "NAME:1x3x224x224"


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The engine to write.")],
    min_shapes: Annotated[
        list[str] | None,
        typer.Option("--min-shapes", "--minShapes", metavar=_FORM, help="By default, opt."),
    ] = None,
    opt_shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--opt-shapes", "--optShapes", "--shapes", metavar=_FORM, help="The shapes to tune for."
        ),
    ] = None,
    max_shapes: Annotated[
        list[str] | None,
        typer.Option("--max-shapes", "--maxShapes", metavar=_FORM, help="By default, opt."),
    ] = None,
    backend: Annotated[
        str, typer.Option(metavar="auto|tensorrt|tensorrt_rtx", help="The builder.")
    ] = "auto",
    kernels: Kernels = "auto",
    timing_cache: Annotated[
        Path | None, typer.Option(help="Read if it exists, and written.")
    ] = None,
    tf32: Tf32 = True,
    as_json: Json = False,
) -> None:
    """Build a TensorRT or TensorRT-RTX engine from an ONNX file."""
    low, high = _flags.shapes("--min-shapes", min_shapes), _flags.shapes("--max-shapes", max_shapes)
    usual = _flags.shapes("--opt-shapes", opt_shapes)
    if missing := (set(low) | set(high)) - set(usual):
        raise InputError(f"expected --opt-shapes for {', '.join(sorted(missing))} as well")
    shapes = {name: (low.get(name, opt), opt, high.get(name, opt)) for name, opt in usual.items()}
    with progress():
        from ..runtime import build_engine

        report = build_engine(
            model,
            output,
            shapes=shapes,
            backend=backend,
            kernels=kernels,
            timing_cache=timing_cache,
            tf32=tf32,
        )
    show(report, as_json)
