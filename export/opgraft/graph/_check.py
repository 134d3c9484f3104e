"""Runs an exported file against the PyTorch model that it came from."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils import _pytree as pytree

from .._errors import InputError, OpgraftError, UnavailableError, VerificationError, summary
from .._libraries import onnxruntime_library
from ..runtime._compare import TOLERANCES, first_difference
from ..runtime._model import our_nodes, read_model
from ..runtime._onnx_runner import OnnxRunner
from ..runtime._runner import Runner, spell
from ..runtime._taps import OverflowProbe
from ..runtime._upcast import narrowest, write_upcast
from . import _second_shape
from ._capture import Captured
from ._report import Check

_log = logging.getLogger("opgraft")

_Sample = tuple[list[NDArray[Any]], list[NDArray[Any]]]


def _arrays(values: list[Any]) -> list[NDArray[Any]]:
    tensors = [torch.as_tensor(value).detach().cpu() for value in values]
    return [(t.float() if t.dtype == torch.bfloat16 else t).numpy() for t in tensors]


@contextmanager
def _as_reference(model: Any) -> Iterator[None]:
    """No gradients, no TF32, and any buffer that forward writes to is put back."""
    switches = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined, unused-ignore]
    switches = switches if torch.cuda.is_initialized() else []
    precisions = [switch.fp32_precision for switch in switches]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.no_grad():
            yield
    finally:
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision
        for buffer, saved in buffers:
            if not torch.equal(buffer, saved):
                buffer.data.copy_(saved)


def _sample(captured: Captured, leaves: list[Any]) -> _Sample:
    with _as_reference(captured.reference):
        outputs = pytree.tree_leaves(captured.call(captured.reference, leaves))
        expected = _arrays(
            [
                output.clone() if torch.is_tensor(output) else output
                for output in outputs
                if output is not None
            ]
        )
    return _arrays(captured.fed(leaves)), expected


def _samples(captured: Captured, notes: list[str]) -> list[_Sample]:
    try:
        samples = [_sample(captured, captured.leaves())]
    except Exception as error:  # the user's forward may raise anything
        raise InputError(f"the model fails on its example inputs: {summary(error)}") from error
    if not _second_shape.is_dynamic(captured):
        return samples
    cause = "the declared ranges allow no other"
    for leaves in _second_shape.candidates(captured):
        try:
            return [*samples, _sample(captured, leaves)]
        except Exception as error:
            cause = f"the model refused each that was tried ({summary(error)})"
    notes.append(f"checked at one shape only: {cause}")
    return samples


def _named(runner: Runner, sample: _Sample) -> tuple[dict[str, Any], dict[str, Any]]:
    inputs, expected = sample
    if len(runner.outputs) != len(expected):
        raise VerificationError(
            f"the file has {len(runner.outputs)} outputs, and the model {len(expected)}"
        )
    feeds = {
        info.name: array.reshape(1) if info.shape == (1,) else array  # a size arrives as a scalar
        for info, array in zip(runner.inputs, inputs, strict=True)
    }
    return feeds, {info.name: array for info, array in zip(runner.outputs, expected, strict=True)}


def _run(runner: Runner, kernels: str, sample: _Sample, tolerance: float) -> Check:
    feeds, expected = _named(runner, sample)
    shapes = {name: array.shape for name, array in feeds.items()}
    where = "with our kernels" if kernels == "all" else "on stock ONNX Runtime"
    where += " at " + ", ".join(f"{name} {spell(shape)}" for name, shape in shapes.items())
    try:
        results = runner.run(feeds)
    except OpgraftError as error:
        raise VerificationError(f"the file does not run {where}: {error}") from error
    name, reason, worst = first_difference(results, expected, tolerance)
    if name:
        raise VerificationError(f"output {name} {reason}, {where}; nothing was written")
    return Check(kernels, shapes, worst, tolerance)


def _check_range(
    probe: OverflowProbe, runner: Runner, sample: _Sample, tolerance: float
) -> list[str]:
    feeds, expected = _named(runner, sample)
    results, tensor, how = probe.run(feeds)
    if tensor and first_difference(results, expected, tolerance)[0]:
        raise VerificationError(
            f'{tensor} {how}; use precision="bf16", or rescale it; nothing was written'
        )
    return [f"{tensor} {how}, though the outputs are still right"] if tensor else []


def check_file(
    path: Path, captured: Captured, tolerance: float | None
) -> tuple[list[Check], list[str]]:
    """Gives the checks that passed, and notes on what they leave out. Raises on a mismatch."""
    notes: list[str] = []
    model = read_model(path)
    dtype, modes = narrowest(model), ["none", "all"] if our_nodes(model) else ["none"]
    tolerance = TOLERANCES[dtype] if tolerance is None else tolerance
    upcast = path.with_name(f"{path.name}.upcast.onnx")
    probe = OverflowProbe(model, write_upcast(path, upcast)) if dtype == "float16" else None
    del model
    if dtype == "bfloat16":
        path = write_upcast(path, upcast)
        notes.append(
            "checked on a float32 copy: ONNX Runtime's CPU provider lacks bfloat16 operators"
        )
    try:
        onnxruntime_library()
    except UnavailableError as error:
        notes += [f"not checked with our kernels: {error}"] * (len(modes) - 1)
        modes = ["none"]

    _log.info("Running the PyTorch model")
    samples = _samples(captured, notes)
    checks = []
    for kernels in modes:
        _log.info("Checking the file %s our library", "with" if kernels == "all" else "without")
        try:
            runner = OnnxRunner(path, kernels=kernels)
        except OpgraftError as error:
            raise VerificationError(f"the exported file does not load: {error}") from error
        if probe:
            notes += _check_range(probe, runner, samples[0], tolerance)
            probe = None
        checks += [_run(runner, kernels, sample, tolerance) for sample in samples]
        del runner  # so that two copies of the weights are never held
    return checks, notes
