"""Connects an operator's backward function to autograd."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._library.autograd import Info, make_autograd_impl

from .._native import Op

Backward = Callable[..., Sequence[Tensor | None]]


@functools.cache
def _only_a_device_follows(raw_keys: int) -> bool:
    """No mode, tensor subclass, transform or lazy view is left to handle the call."""
    keys = torch._C.DispatchKeySet.from_raw_repr(raw_keys) & torch._C._after_autograd_keyset
    return keys.highestPriorityTypeId().name in ("CPU", "CUDA")


def register_gradient(
    lib: Any,
    overload: Any,
    op: Op,
    kernel: Callable[..., Any],
    backward: Backward | None,
    saves: Sequence[str],
) -> None:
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
            second = ", so a second derivative is refused"
            raise RuntimeError(f"{op.name} has no derivative{'' if op.onnx_type else second}")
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

    general: Any = make_autograd_impl(overload, Info(differentiate, setup))

    def dispatch(keys: Any, *args: Any) -> Any:
        """As `torch.library.register_autograd`, but a plain call is dispatched only once."""
        if _only_a_device_follows(keys.raw_repr()) and not (
            torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        ):
            return kernel(*args)
        return general(keys, *args)

    lib.impl(op.name, dispatch, "Autograd", with_keyset=True)
