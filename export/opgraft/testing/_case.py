"""What a case is, and how its result is judged."""

import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._core.libraries import PACKAGE
from .._core.native import Op
from .._core.registry import library_of
from .._torch.calls import dtype_name, flat_inputs, flat_outputs, nested_inputs, node_inputs
from .._torch.reference import evaluate, reference_of
from .._torch.running import to_numpy

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "tf32": 1e-3, "float16": 2e-3, "bfloat16": 1.5e-2}
"""The relative L2 error against float64 that a result in each dtype may have."""

_WIDEST = dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64)
_WIDEST[torch.int32] = torch.int64

Inputs = Sequence[Any]  # tensors, with None for an absent one and a list's items one by one


def randn(*shape: int) -> Tensor:
    """Makes an input for a case.

    Args:
        shape: Its sizes.

    Returns:
        Normal numbers in float64, which each back end gets in its own dtype.

    Example:
        >>> testing.randn(2, 3).dtype
        torch.float64
    """
    return torch.randn(shape, dtype=torch.float64)


def assert_close(got: Any, want: Any, tolerance: float | None = None) -> None:
    """Asserts that a result is right, by its relative L2 error.

    NaN and infinity have to be where `want` has them, and nowhere else.

    Args:
        got: The result.
        want: The reference.
        tolerance: The error allowed. The default is the one for `got`'s dtype.

    Example:
        >>> want = testing.randn(100)
        >>> testing.assert_close(want.half(), want)
    """
    if tolerance is None:
        tolerance = TOLERANCES.get(dtype_name(got.dtype), 0)
    got, want = (torch.as_tensor(t).detach().cpu().double() for t in (got, want))
    expect(got.shape == want.shape, f"the shape is {list(got.shape)}, and not {list(want.shape)}")
    finite = want.isfinite()
    alike = torch.equal(got.isfinite(), finite) and torch.equal(
        got[~finite].nan_to_num(), want[~finite].nan_to_num()
    )
    expect(alike, "NaN or infinity is in the wrong place, or an element was never written")
    error, size = (got[finite] - want[finite]).norm(), want[finite].norm()
    expect(error <= tolerance * size, f"relative error {error / size:.2e} is past {tolerance}")


def expect(holds: Any, otherwise: str) -> None:
    """Unlike `assert`, this still checks under `python -O`."""
    if not holds:
        raise AssertionError(otherwise)


def gradients_of(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Makes the reference of a backward operator from that of the forward one.

    Args:
        function: The forward reference.

    Returns:
        A function that takes the inputs and then the output's gradient, and gives the gradients of
        the floating inputs.

    Example:
        >>> testing.gradients_of(torch.square)(torch.tensor([3.0]), torch.ones(1))
        (tensor([6.]),)
    """

    def reference(*inputs: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
        leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs[:-1]]
        wanted, output = [t for t in leaves if t.requires_grad], function(*leaves, **attrs)
        if not output.requires_grad:
            return tuple(map(torch.zeros_like, wanted))
        return torch.autograd.grad(output, wanted, inputs[-1], materialize_grads=True)

    return reference


@dataclass
class Operator:
    """One operator's test cases. Add to it with `case` and `bad`, and then pass it to `checks`.

    Args:
        name: The operator's name in its descriptor.
        reference: The operator in plain PyTorch, over the descriptor's inputs and attributes. By
            default it is the operator's own, from its reference.py.
        axes: A string for each input, with a letter for each axis that is to be dynamic and a dot
            for the others. Axes with one letter have one size. It may also be a function from the
            shapes and the attributes to those strings.
        defaults: Attributes for every case.
        exact: Whether results must equal the reference's exactly.
        differentiable: Whether its gradients are checked, if it is an ONNX node.
        package: The extension that has it.
        no_gradient: The names of real inputs that get no gradient, such as boxes.
    """

    name: str
    reference: Callable[..., Any] | None = None
    axes: Sequence[str] | Callable[..., Sequence[str]] = ()
    defaults: dict[str, Any] = field(default_factory=dict)
    exact: bool = False
    differentiable: bool = True
    package: str = PACKAGE
    no_gradient: Sequence[str] = ()
    cases: list["Case"] = field(default_factory=list, init=False)
    bad_cases: list["Case"] = field(default_factory=list, init=False)

    @property
    def descriptor(self) -> Op:
        return library_of(self.package).ops[self.name]

    def case(
        self, name: str, make: Callable[[], Inputs], /, *, kernels_only: bool = False, **attrs: Any
    ) -> None:
        """Adds a case that has to give the reference's result.

        Args:
            name: What the case's checks are called.
            make: Gives the inputs, from a seeded generator. Real ones should be float64.
            kernels_only: Marks behaviour that the node's body does not promise.
            attrs: The operator's attributes.
        """
        self.cases.append(Case(self, name, make, self.defaults | attrs, kernels_only))

    def bad(self, name: str, make: Callable[[], Inputs], message: str, /, **attrs: Any) -> None:
        """Adds a case that has to be refused.

        Args:
            name: What the case's check is called.
            make: Gives the inputs.
            message: A pattern that the error has to match.
            attrs: The operator's attributes.
        """
        self.bad_cases.append(Case(self, name, make, self.defaults | attrs, message=message))


def _widened(inputs: Inputs) -> list[Any]:
    return [t if t is None else t.to(_WIDEST.get(t.dtype, t.dtype)) for t in inputs]


@dataclass(eq=False)
class Case:
    """One set of inputs and attributes for an operator."""

    operator: Operator
    name: str
    make: Callable[[], Inputs]
    attrs: dict[str, Any]
    kernels_only: bool = False
    message: str = ""
    _results: dict[Any, list[Tensor]] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.operator.name}-{self.name}"

    @property
    def op(self) -> Op:
        return self.operator.descriptor

    @property
    def attr_values(self) -> list[Any]:
        return self.op.attr_values(self.attrs)

    @functools.cached_property
    def _inputs(self) -> Inputs:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(zlib.crc32(str(self).encode()))
            given = self.make()
        return flat_inputs(self.op, [*given, *[None] * (len(self.op.inputs) - len(given))])

    def inputs(self, signature: Sequence[str], *, graph: bool = False) -> list[Any]:
        """In these dtypes. A graph takes no bool and no absent input."""
        op, tensors = self.op, []
        for position, tensor in enumerate(self._inputs):
            dtype = signature[op.described_at(position)]
            kept = tensor is None or (tensor.dtype == torch.bool and not graph)
            if dtype == "int32" and not kept and tensor.dtype == torch.int64:
                tensor = tensor.clamp(-(2**31), 2**31 - 1)
            tensors.append(tensor if kept else tensor.to(getattr(torch, dtype), copy=True))
        if graph and any(tensor is None for tensor in tensors):
            filled = enumerate(self._filled(tensors))
            return [each.to(getattr(torch, signature[op.described_at(i)])) for i, each in filled]
        return tensors

    def _filled(self, inputs: Inputs) -> list[Tensor]:
        return node_inputs(self.op, [*nested_inputs(self.op, inputs), *self.attr_values])

    def dynamic_axes(self) -> list[dict[int, str]]:
        """For each input, a name for each dynamic axis. A list's items each have their own."""
        op, axes = self.op, self.operator.axes or [""] * len(self.op.inputs)
        shapes = [() if tensor is None else tensor.shape for tensor in self._inputs]
        strings = axes(shapes, **self.attrs) if callable(axes) else axes
        found = []
        for position, shape in enumerate(shapes):
            letters = strings[op.described_at(position)][: len(shape)]
            suffix = str(position) if op.input(position).is_list else ""
            found.append({axis: each + suffix for axis, each in enumerate(letters) if each != "."})
        return found

    def expected(self, inputs: Inputs) -> list[Tensor]:
        op = self.op
        if self.operator.reference:
            wide = nested_inputs(op, _widened(inputs))
            return flat_outputs(op, self.operator.reference(*wide, **self.attrs))
        if (reference := reference_of(op)) is None:
            raise ValueError(f"{op.name} has no function in a reference.py; give its Operator one")
        # In this order, as the operator itself may take no wider type.
        return evaluate(op, reference, _widened(self._filled(inputs)), self.attr_values)

    def check(
        self,
        inputs: Inputs,
        outputs: Sequence[Tensor],
        signature: Sequence[str],
        tolerance: float | None = None,
    ) -> None:
        dtypes = [dtype_name(output.dtype) for output in outputs]
        wanted = list(signature[len(self.op.inputs) :])
        wanted += wanted[-1:] * (len(outputs) - len(wanted))  # for a list
        expect(dtypes == wanted, f"the outputs are {dtypes}, and not {wanted}")
        key = tuple(t if t is None else zlib.crc32(to_numpy(t.double()).tobytes()) for t in inputs)
        if key not in self._results:  # a reference takes longer than most back ends
            self._results[key] = self.expected(inputs)
        for got, want in zip(outputs, self._results[key], strict=True):
            assert_close(got, want, 0 if self.operator.exact else tolerance)

    def detached(self) -> "Case":
        """A copy that pickles, for a back end in another process. It cannot judge a result."""
        op, operator = self.op, self.operator
        shapes = [() if tensor is None else tensor.shape for tensor in self._inputs]
        axes = operator.axes(shapes, **self.attrs) if callable(operator.axes) else operator.axes
        make: Callable[[], Inputs] = functools.partial(list, nested_inputs(op, self._inputs))
        return Case(
            Operator(op.name, axes=axes, package=operator.package), self.name, make, self.attrs
        )
