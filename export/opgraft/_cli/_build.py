from pathlib import Path
from typing import Annotated

import typer

from .._errors import InputError
from . import _flags
from ._console import Json, Kernels, Tf32, progress, show


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The engine to write.")],
    min_shapes: _flags.MinShapes = None,
    opt_shapes: _flags.OptShapes = None,
    max_shapes: _flags.MaxShapes = None,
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
    """Build a TensorRT or TensorRT-RTX engine from an ONNX file.

    The smallest and largest shapes are by default the usual ones.
    """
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
