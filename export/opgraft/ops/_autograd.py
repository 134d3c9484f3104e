"""Connects an operator's backward function to autograd and to `torch.func`."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._native import Op, library
from ._transforms import Whole, in_forward_mode, no_forward_mode

Backward = Callable[..., Sequence[Tensor | None]]


def _refusing_tangents(op: Op, kernel: Callable[..., Any]) -> Callable[..., Any]:
    if not any("float" in dtype for dtype in op.signatures[0][len(op.inputs) :]):
        return kernel  # integer results have no tangents to lose

    def checked(keyset: Any, *args: Any) -> Any:
        if in_forward_mode(args[0]):
            for tensor in args[: len(op.inputs)]:
                if tensor is not None and unpack_dual(tensor).tangent is not None:
                    raise no_forward_mode(op.name)
        return kernel(keyset, *args)

    return checked


class Library(torch.library.Library):
    """The kernel that `register_autograd` makes drops tangents. Here it refuses them instead.

    It is wrapped as it is registered, which costs a call far less than overriding it afterwards.
    """

    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        if dispatch_key == "Autograd":
            fn = _refusing_tangents(library().ops[op_name], fn)
        super().impl(op_name, fn, dispatch_key, **options)  # type: ignore[no-untyped-call, unused-ignore]


def register_gradient(
    lib: Library, overload: Any, op: Op, backward: Backward | None, saves: Sequence[str]
) -> Callable[..., Any]:
    """Gives the operator in the form that `torch.func.grad` takes, as it refuses the overload."""
    inputs = [arg.name for arg in op.inputs]
    tensors = inputs + [arg.name for arg in op.outputs]
    positions = [tensors.index(name) for name in saves]

    def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        given = inputs[: len(op.inputs)]
        every = [*given, *(output if isinstance(output, tuple) else [output])]
        ctx.save_for_backward(*(every[i] for i in positions))
        ctx.shapes = [None if tensor is None else tensor.shape for tensor in given]
        ctx.attrs = inputs[len(op.inputs) :]

    def differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if backward is None:
            rest = "; detach its inputs" if op.onnx_type else ", so a second derivative is refused"
            raise RuntimeError(f"{op.name} has no derivative{rest}")
        saved = SimpleNamespace(
            **dict(zip(saves, ctx.saved_tensors, strict=True)),
            **{attr.name: value for attr, value in zip(op.attrs, ctx.attrs, strict=True)},
            shapes=dict(zip(inputs, ctx.shapes, strict=True)),
            needs=dict(zip(inputs, ctx.needs_input_grad, strict=False)),
        )
        found = list(backward(saved, *grads))
        found += [None] * (len(ctx.needs_input_grad) - len(found))
        return tuple(
            grad if needed else None
            for grad, needed in zip(found, ctx.needs_input_grad, strict=True)
        )

    torch.library.register_autograd(overload, differentiate, setup_context=setup, lib=lib)

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        setup_context = staticmethod(setup)
        backward = staticmethod(differentiate)

        @staticmethod
        def forward(*args: Any) -> Any:
            return overload(*args)

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            raise no_forward_mode(op.name)

    def transformable(*args: Any) -> Any:
        return Transformable.apply(*(Whole(a) if isinstance(a, list) else a for a in args))

    return transformable
