"""What a case is, and how its result is judged."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import torch

from opgraft._native import library

# Relative L2 error against float64.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "tf32": 1e-3, "float16": 2e-3, "bfloat16": 1.5e-2}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def to_numpy(tensor):
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_torch(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def assert_close(got, want, tolerance=None):
    """NaN and infinity have to be where the reference has them, and nowhere else."""
    if tolerance is None:
        tolerance = TOLERANCES[str(got.dtype).removeprefix("torch.")]
    got, want = (torch.as_tensor(t).detach().cpu().double() for t in (got, want))
    assert got.shape == want.shape
    finite = want.isfinite()
    assert torch.equal(got.isfinite(), finite), "NaN or infinity is in the wrong place"
    assert torch.equal(got[~finite].nan_to_num(), want[~finite].nan_to_num())
    error, size = (got[finite] - want[finite]).norm(), want[finite].norm()
    assert error <= tolerance * size, f"relative error {error / size:.2e} is past {tolerance}"


def gradients_of(function):
    """From its inputs and its output's gradient to the gradients of its floating inputs."""

    def reference(*inputs):
        leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs[:-1]]
        wanted, output = [t for t in leaves if t.requires_grad], function(*leaves)
        if not output.requires_grad:
            return tuple(map(torch.zeros_like, wanted))
        return torch.autograd.grad(output, wanted, inputs[-1], materialize_grads=True)

    return reference


@dataclass
class Operator:
    name: str
    reference: Callable  # plain PyTorch, over the descriptor's inputs and attributes
    axes: Callable  # from the attributes to a string for each input: a letter for each dynamic axis
    defaults: dict = field(default_factory=dict)
    exact: bool = False
    differentiable: bool = True  # if it is an ONNX node
    cases: list = field(default_factory=list)
    bad_cases: list = field(default_factory=list)

    @property
    def descriptor(self):
        return library().ops[self.name]

    def case(self, name, make, *, kernels_only=False, **attrs):
        """`kernels_only` marks behaviour that the body does not promise."""
        self.cases.append(Case(self, name, make, self.defaults | attrs, kernels_only))

    def bad(self, name, make, message, **attrs):
        self.bad_cases.append(Case(self, name, make, self.defaults | attrs, message=message))


@dataclass(eq=False)
class Case:
    operator: Operator
    name: str
    make: Callable
    attrs: dict
    kernels_only: bool = False
    message: str = ""
    _results: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.operator.name}-{self.name}"

    @property
    def op(self):
        return self.operator.descriptor

    @property
    def attr_values(self):
        return [self.attrs[attr.name] for attr in self.op.attrs]

    @functools.cached_property
    def _inputs(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(zlib.crc32(str(self).encode()))
            return self.make()

    def inputs(self, signature, *, graph=False):
        """In these dtypes. A graph takes no bool and no absent input."""
        tensors = []
        for tensor, dtype in zip(self._inputs, signature, strict=False):
            kept = tensor is None or (tensor.dtype == torch.bool and not graph)
            if dtype == "int32" and not kept and tensor.dtype == torch.int64:
                tensor = tensor.clamp(-(2**31), 2**31 - 1)
            tensors.append(tensor if kept else tensor.to(getattr(torch, dtype), copy=True))
        if graph and any(tensor is None for tensor in tensors):
            specs = [
                t if t is None else (d, t.shape) for t, d in zip(tensors, signature, strict=False)
            ]
            shapes = library().plan(self.op, specs, self.attr_values).input_shapes
            for i, arg in enumerate(self.op.inputs):
                if tensors[i] is None:
                    dtype = getattr(torch, signature[i])
                    tensors[i] = torch.full(shapes[i], arg.when_absent, dtype=dtype)
        return tensors

    def dynamic_axes(self):
        """For each input, a letter for each dynamic axis."""
        shapes = [() if tensor is None else tensor.shape for tensor in self._inputs]
        return [
            {axis: letter for axis, letter in enumerate(letters[: len(shape)]) if letter != "."}
            for letters, shape in zip(self.operator.axes(shapes, **self.attrs), shapes, strict=True)
        ]

    def expected(self, inputs):
        wide = [t.double() if t is not None and t.is_floating_point() else t for t in inputs]
        result = self.operator.reference(*wide, **self.attrs)
        return list(result) if isinstance(result, tuple) else [result]

    def check(self, inputs, outputs, signature, tolerance=None):
        dtypes = [str(output.dtype).removeprefix("torch.") for output in outputs]
        assert dtypes == list(signature[len(inputs) :])
        key = tuple(t if t is None else zlib.crc32(to_numpy(t.double()).tobytes()) for t in inputs)
        if key not in self._results:  # a reference takes longer than most back ends
            self._results[key] = self.expected(inputs)
        for got, want in zip(outputs, self._results[key], strict=True):
            assert_close(got, want, 0 if self.operator.exact else tolerance)
