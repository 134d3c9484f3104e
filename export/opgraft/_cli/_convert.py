from pathlib import Path
from typing import Annotated

import typer

from ._console import Json, show


def convert(
    model: Annotated[Path, typer.Argument(help="An ONNX file from mmcv or mmdeploy.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    as_json: Json = False,
) -> None:
    """Turn a file's mmcv and mmdeploy nodes into ours."""
    from ..graph import convert_onnx

    show(convert_onnx(model, output), as_json)
