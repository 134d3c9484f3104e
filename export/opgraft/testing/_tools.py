"""Checks one case under PyTorch's tools: autograd, autocast, the compiler and the exporter."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._torch.binding import CALLERS
from .._torch.calls import dtype_name, flat_outputs, nested_inputs
from ..graph import ExportReport, to_onnx
from ._backends import need_package, overload_of
from ._case import TOLERANCES, Case, Inputs, assert_close, expect

_GRADIENT_TOLERANCE = 2e-5


def differentiable(case: Case) -> bool:
    return bool(case.op.onnx_type) and case.operator.differentiable


def leaves(case: Case, dtype: str = "float32", device: str = "cpu") -> list[Any]:
    """The inputs, of which the reals need gradients if the operator has any."""
    signature = [dtype if name == "float32" else name for name in case.op.signatures[0]]
    inputs = [t if t is None else t.to(device) for t in case.inputs(signature)]
    for position, tensor in enumerate(inputs if differentiable(case) else ()):
        wanted = case.op.input(position).name not in case.operator.no_gradient
        if wanted and tensor is not None and tensor.is_floating_point():
            tensor.requires_grad_()
    return inputs


def caller(case: Case) -> Callable[..., list[Tensor]]:
    """What `define` gave, with the case's attributes."""
    op, attrs = case.op, case.attrs
    call = CALLERS[overload_of(op)]
    return lambda *inputs: flat_outputs(op, call(*nested_inputs(op, inputs), **attrs))


def _gradients(outputs: list[Tensor], inputs: Inputs) -> list[Tensor]:
    """For output gradients that depend only on the outputs' shapes."""
    wanted = [t for t in inputs if t is not None and t.requires_grad]
    generator, terms = torch.Generator().manual_seed(0), []
    for output in outputs:
        weights = torch.randn(output.shape, generator=generator).bfloat16().to(output)
        if output.requires_grad:
            terms.append((output * weights).sum())
    if not terms:
        return list(map(torch.zeros_like, wanted))
    return list(torch.autograd.grad(terms, wanted, materialize_grads=True))


def check_gradients(case: Case, device: str = "cpu") -> None:
    inputs = leaves(case, device=device)
    got = _gradients(caller(case)(*inputs), inputs)
    want = _gradients(case.expected([t if t is None else t.cpu() for t in inputs]), inputs)
    for each, reference in zip(got, want, strict=True):
        assert_close(each, reference, _GRADIENT_TOLERANCE)


def check_registration(case: Case, device: str = "cpu") -> None:
    """torch's own test of the schema, the shapes and the gradient's wiring."""
    inputs = nested_inputs(case.op, leaves(case, device=device))
    torch.library.opcheck(overload_of(case.op), (*inputs, *case.attr_values))


def check_compile(case: Case, device: str = "cpu") -> None:
    """As one graph with dynamic sizes, forward and backward."""
    torch.compiler.reset()
    function, inputs = caller(case), leaves(case, device=device)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    got, want = compiled(*inputs), function(*inputs)
    if differentiable(case):
        got, want = ([*each, *_gradients(each, inputs)] for each in (got, want))
    for each, reference in zip(got, want, strict=True):
        assert_close(each, reference)


def check_autocast(case: Case, device: str = "cpu") -> None:
    """Only an operator with `Precision::kNarrow` computes in autocast's dtype."""
    op, inputs = case.op, leaves(case, device=device)
    with torch.autocast(device, torch.bfloat16):
        outputs = caller(case)(*inputs)
    dtype = "bfloat16" if op.precision == "narrow" and op.onnx_type else "float32"
    wanted = case.expected([t if t is None else t.cpu() for t in inputs])
    for arg, output, want in zip(op.outputs, outputs, wanted, strict=False):
        found = dtype_name(output.dtype)
        expect(arg.role != "data" or found == dtype, f"{arg.name} is {found}, and not {dtype}")
        assert_close(output, want, TOLERANCES[dtype])
    if differentiable(case):
        for each, reference in zip(
            _gradients(outputs, inputs), _gradients(wanted, inputs), strict=True
        ):
            assert_close(each, reference, 2 * TOLERANCES[dtype])


class Calling(torch.nn.Module):
    """Calls the case's operator, after `prepare` on each real input."""

    def __init__(self, case: Case, prepare: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        super().__init__()
        self._call, self._prepare = caller(case), prepare

    def forward(self, inputs: list[Any]) -> list[Tensor]:
        reals = (t is not None and t.is_floating_point() for t in inputs)
        return self._call(
            *(self._prepare(t) if real else t for t, real in zip(inputs, reals, strict=True))
        )


def check_export(case: Case) -> ExportReport:
    """The export runs the file against PyTorch, with the kernel and with the body."""
    need_package("onnxruntime")
    with tempfile.TemporaryDirectory() as folder:
        inputs = case.inputs(case.op.signatures[0])
        report = to_onnx(Calling(case), (inputs,), Path(folder, "case.onnx"))
    expect(report.nodes == {case.op.node_types[0]: 1}, f"the file has the nodes {report.nodes}")
    return report
