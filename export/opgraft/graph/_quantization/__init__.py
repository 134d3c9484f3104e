"""Writes an INT8 file, with QuantizeLinear and DequantizeLinear nodes. It needs no torch."""

import bisect
import functools
import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ..._errors import InputError, OpgraftError, VerificationError, require_tolerance
from ..._files import PathLike, external_files, publish, require_distinct, require_file, staging
from ..._onnx.model import count_by_type, foreign_nodes, read_model, tensors
from ..._onnx.quantized import INT8_ERROR, is_quantized
from ...runtime._checking.rounding import narrowest
from ...runtime._checking.skeleton import Skeleton, read_without_weights, without_local_functions
from ...runtime._onnx_runner import onnxruntime
from .. import _save
from .._opsets import raised
from .._passes._shapes import Shapes
from ._calibration import Calibration
from ._insertion import Quantizer
from ._layers import Plan, named_by, plan_for
from ._measuring import Meter, save_arrays
from ._report import QuantizeReport
from ._samples import Feeds, Samples

__all__ = ["QuantizeReport", "quantize"]

_LEAST_OPSET = 13  # for a scale on each channel
_HELD_OUT_EVERY, _MOST_HELD_OUT = 5, 32
_FEW_SAMPLES = 32
_PROGRESS_EVERY = 10
_LARGE_ERROR = 0.25

_log = logging.getLogger("opgraft")


def _require_float32(model: onnx.ModelProto, source: Path) -> None:
    if foreign := foreign_nodes(model):
        raise InputError(f"{source} has {count_by_type(foreign)}; run opgraft convert on it first")
    if is_quantized(model):
        raise InputError(f"{source} is quantised already; start from its float32 original")
    if (dtype := narrowest(model)) != "float32":
        raise InputError(f"{source} computes in {dtype}; start from its float32 original")


def _planned(source: Path, scratch: Path) -> tuple[Skeleton, Plan]:
    proto = read_without_weights(source, scratch)
    _require_float32(proto, source)
    model = _save.load(raised(without_local_functions(proto), _LEAST_OPSET, source), scratch)
    RemoveUnusedNodesPass()(model)
    Shapes(model)  # which gives each tensor its type
    plan = plan_for(model.graph)
    if not plan.layers:
        raise InputError(f"{source} has no convolution or matrix product that can be quantised")
    return Skeleton(ir.to_proto(model), scratch, ()), plan


def _progress(what: str, index: int, count: int | None) -> None:
    if index % _PROGRESS_EVERY == 0:
        _log.info("%s %d%s", what, index + 1, f" of {count}" if count else "")


def _calibrate(
    skeleton: Skeleton, plan: Plan, samples: Samples
) -> tuple[dict[str, float], int, list[Path]]:
    """Gives each tensor's range, the number of samples that set them, and those held out."""
    calibration, used, held_out = Calibration(skeleton, plan.observed), 0, list[Path]()
    for index, (name, read) in enumerate(samples.for_model(calibration.runner)):
        _progress("Reading sample", index, samples.count)
        try:
            if index % _HELD_OUT_EVERY == 1 and len(held_out) < _MOST_HELD_OUT:
                held_out.append(skeleton.folder / f"sample_{index}.npz")
                save_arrays(held_out[-1], read())
            else:
                calibration.add(read())
                used += 1
        except OpgraftError as error:
            message = str(error) if name in str(error) else f"cannot use {name}: {error}"
            raise InputError(message) from error
    if not held_out:
        raise InputError(f"expected at least 2 samples, so that one can be held out, got {used}")
    return calibration.peaks, used, held_out


def _costs(names: list[str], quantizer: Quantizer, meter: Meter) -> dict[str, float]:
    costs = {}
    for index, name in enumerate(names):
        _progress("Measuring the cost of layer", index, len(names))
        costs[name] = meter.quick_error(quantizer.with_layers([name]))
    return dict(sorted(costs.items(), key=lambda pair: -pair[1]))


def _within(tolerance: float, ranked: list[str], error_of: Callable[[int], float]) -> int:
    """How many of the costliest layers to leave out. `error_of` takes that number."""
    if error_of(0) <= tolerance:
        return 0
    counts = range(len(ranked))
    left_out = bisect.bisect_left(counts, True, 1, key=lambda n: error_of(n) <= tolerance)
    if left_out >= len(ranked):
        raise VerificationError(
            f"the error is {error_of(len(ranked) - 1):.1e} even with one layer in INT8, past the "
            f"tolerance of {tolerance:g}; nothing was written"
        )
    return left_out


def _write(skeleton: Skeleton, error: float, external: bool, folder: Path, target: Path) -> int:
    """Gives the size."""
    _log.info("Writing the file")
    model = _save.load(skeleton.model, skeleton.folder)
    RemoveUnusedNodesPass()(model)
    model.metadata_props[INT8_ERROR] = f"{error:.3g}"
    weights = _save.save(model, staged := folder / target.name, external)
    size = sum(each.stat().st_size for each in (staged, weights) if each)
    if weights:
        publish(weights, target.with_name(weights.name))
    publish(staged, target)
    return size


def quantize(
    source: PathLike,
    path: PathLike,
    samples: Iterable[Feeds] | PathLike,
    *,
    keep: Sequence[str] = (),
    tolerance: float | None = None,
    rank: bool = True,
) -> QuantizeReport:
    """Writes an INT8 copy of a float32 file, which ONNX Runtime runs and TensorRT builds.

    Args:
        source: The ONNX file to read.
        path: The file to write.
        samples: Dicts of arrays by input name, which are read once. It may also be a folder of .npy
            or .npz files, or of pictures if the file records how to prepare them. One sample in
            five, up to 32, is held out to measure the error.
        keep: The layers to leave in floating point, by their modules or by shell patterns.
        tolerance: If it is given, the layers that add most error are left too, until the relative
            L2 error is within it.
        rank: Whether to measure each layer's error, even where the tolerance does not need it.

    Returns:
        A report, which prints as a summary.

    Example:
        >>> samples = ({"x": np.random.rand(1, 3, 64, 64).astype("float32")} for _ in range(40))
        >>> report = opgraft.quantize("model.onnx", "int8.onnx", samples)
        >>> report.calibrated_on, report.held_out
        (32, 8)
    """
    require_tolerance(tolerance)
    onnxruntime()
    old, target, given = require_file(source), Path(path), Samples(samples)
    weights = external_files(old, tensors(read_model(old)))
    for each in (old, *weights, *given.files):
        require_distinct(each, target)
    with staging(target) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        _log.info("Reading the graph")
        skeleton, plan = _planned(old, Path(scratch))
        kept = named_by([keep] if isinstance(keep, str) else keep, plan.names)
        if len(kept) == len(plan.names):
            raise InputError("every layer is to be kept, which leaves nothing to quantise")
        peaks, used, held_out = _calibrate(skeleton, plan, given)
        notes = []
        if used < _FEW_SAMPLES:
            notes.append(f"so few samples may miss the true ranges; give {_FEW_SAMPLES} or more")
        if unseen := {layer.name for layer in plan.layers if not peaks[layer.input]} - kept:
            notes.append(f"{len(unseen)} layers were kept, as no sample gave them any input but 0")
        if not (chosen := [name for name in plan.names if name not in kept | unseen]):
            raise InputError("no sample gives any layer an input but 0; give real ones")

        quantizer, meter = Quantizer(skeleton, plan, peaks), Meter(skeleton, held_out)

        @functools.cache
        def errors_without(count: int) -> dict[str, float]:
            _log.info("Measuring the error with %d layers in INT8", len(chosen) - count)
            return meter.errors(quantizer.with_layers(chosen[count:]))

        def error_without(count: int) -> float:
            return max(errors_without(count).values(), default=0.0)

        too_far = tolerance is not None and error_without(0) > tolerance
        costs = _costs(chosen, quantizer, meter) if rank or too_far else {}
        chosen = list(costs) or chosen
        left_out = 0 if tolerance is None else _within(tolerance, chosen, error_without)
        error, final = error_without(left_out), set(chosen[left_out:])
        if tolerance is None and not error <= _LARGE_ERROR:
            notes.append("this error is large; tolerance= (--tolerance) keeps the costliest layers")
        original_size = sum(each.stat().st_size for each in (old, *weights))
        size = _write(quantizer.with_layers(final), error, bool(weights), folder, target)
    return QuantizeReport(
        path=target,
        size=size,
        original_size=original_size,
        quantized=[name for name in plan.names if name in final],
        kept=[name for name in plan.names if name not in final],
        calibrated_on=used,
        held_out=len(held_out),
        error=error,
        errors=errors_without(left_out),
        costs=costs,
        notes=notes,
    )
