"""Connects an operator's backward function to autograd."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._native import Op

Backward = Callable[..., Sequence[Tensor | None]]


def register_gradient(
    lib: Any, overload: Any, op: Op, backward: Backward | None, saves: Sequence[str]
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

    torch.library.register_autograd(overload, differentiate, setup_context=setup, lib=lib)
