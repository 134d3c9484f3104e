"""The steps of an export, in order."""

import logging
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import InputError, require_choice, require_module, require_tolerance
from .._files import PathLike, publish, require_distinct, staging
from .._libraries import Libraries, checked_libraries
from .._registry import advice_on_exporting
from ..runtime._onnx_runner import onnxruntime
from ._report import Check, ExportReport

if TYPE_CHECKING:
    import torch

_log = logging.getLogger("opgraft")


def _check_names(input_names: Sequence[str] | None, output_names: Sequence[str] | None) -> None:
    if isinstance(input_names, str) or isinstance(output_names, str):
        raise InputError("expected input_names and output_names to be lists, got a string")
    names = [*(input_names or ()), *(output_names or ())]
    if bad := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise InputError(f"expected distinct, non-empty input and output names, got {bad[0]!r}")


def to_onnx(
    model: "torch.nn.Module | torch.export.ExportedProgram",
    args: Any,
    path: PathLike,
    *,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    precision: str | None = None,
    opset: int | None = None,
    rewrite: bool = True,
    verify: bool = True,
    tolerance: float | None = None,
    custom_translation_table: Mapping[Any, Any] | None = None,
    libraries: Libraries = (),
) -> ExportReport:
    """Exports a model to an ONNX file that runs anywhere, and uses our kernels where it can.

    The model is exported in eval mode, and is left as it was.

    Args:
        model: A module, or a program from `torch.export`.
        args: The example inputs, as for `torch.export.export`. With a program, None takes the
            program's own.
        path: The file to write. It is replaced only when everything has passed.
        kwargs: Example inputs that the model takes by keyword.
        dynamic_shapes: As for `torch.export.export`. A string also names a dynamic dimension.
        input_names: By default, the names of `forward`'s parameters.
        output_names: By default, the result's keys or fields, or else `output`.
        precision: "fp16" or "bf16" for a graph that computes in that type. The inputs and outputs
            keep their dtypes.
        opset: The ONNX opset. It is at least 18, or 22 for bf16.
        rewrite: Whether to fold norms, and to find our operators in ordinary PyTorch.
        verify: Whether to run the file against the model first, with and without our library, and
            at a second shape if shapes are dynamic.
        tolerance: The relative L2 error allowed in each output. The default depends on the
            precision.
        custom_translation_table: As for `torch.onnx.export`.
        libraries: ONNX Runtime libraries that the check loads, for nodes that are not ours.

    Returns:
        A report, which prints as a summary.

    Example:
        >>> layer, x = nn.DeformConv2dPack(4, 2, 3), torch.randn(1, 4, 6, 8)
        >>> opgraft.to_onnx(layer, (x,), "layer.onnx", dynamic_shapes=({0: "batch"},)).nodes
        {'OpgraftDeformConv2d': 1}
    """
    require_module("torch", "export")
    from ._blame import checked
    from ._capture import capture, in_eval_mode
    from ._lower import Options
    from ._writer import Writer

    _check_names(input_names, output_names)
    require_choice("precision", precision, (None, "fp16", "bf16"))
    require_tolerance(tolerance)
    if verify:
        onnxruntime()
    target, named = Path(path), checked_libraries(libraries)
    for library in named:
        require_distinct(library, target)
    with staging(target) as folder, in_eval_mode(model), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own internals
        _log.info("Capturing the model")
        advice = advice_on_exporting(model)
        try:
            captured = capture(model, args, kwargs, dynamic_shapes)
        except InputError as error:
            if not advice:
                raise
            raise InputError(f"{advice}. As it is, {error}") from error.__cause__
        table = custom_translation_table or {}
        options = Options(opset, precision, input_names, output_names, dynamic_shapes, table)
        writer = Writer(captured, options)
        written = writer.write(folder / target.name, None if rewrite else ())
        checks: list[Check] = []
        notes = ["not checked against the model"]
        if verify:
            checks, notes = checked(writer, written, tolerance, named)
        if weights := written.weights:
            publish(weights, weights := target.with_name(weights.name))
        publish(written.path, target)

    return ExportReport(
        target,
        weights,
        written.opset,
        written.inputs,
        written.outputs,
        written.nodes,
        checks,
        [*notes, advice] if advice else notes,
        written.rewrites,
        written.near_misses,
    )
