"""The PyTorch adapter: turns a descriptor into `torch.ops.opgraft.<name>`."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._native import CPU, UNKNOWN, Op, Plan, TensorSpec, evaluate, library
from ._autograd import Backward, Library, register_gradient
from ._transforms import is_tracing, under_func_grad

_LIBRARY = Library("opgraft", "DEF")  # type: ignore[no-untyped-call, unused-ignore]
_CACHED_PLANS = 256  # for each operator
_SCHEMA_TYPES = {"int": "int", "float": "float", "ints": "int[]"}


def _find_gomp_parallel() -> int:
    """The address of the OpenMP entry point that torch uses, or 0. Kernels borrow its threads."""
    try:
        # A lookup in a library also covers the libraries that it links.
        function = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_GOMP_PARALLEL = _find_gomp_parallel()


def allows_tf32() -> bool:
    """torch's setting for convolutions. Unlike `allow_tf32`, this can be read under either API."""
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined, unused-ignore]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _schema(op: Op) -> str:
    arguments = [f"Tensor{'' if arg.when_absent is None else '?'} {arg.name}" for arg in op.inputs]
    arguments += [f"{_SCHEMA_TYPES[attr.type]} {attr.name}" for attr in op.attrs]
    results = ", ".join(["Tensor"] * len(op.outputs))
    results = results if len(op.outputs) == 1 else f"({results})"
    return f"{op.name}({', '.join(arguments)}) -> {results}"


def _refuse_devices(op: Op, tensors: Sequence[Any]) -> None:
    first = tensors[0].device
    for arg, tensor in zip(op.inputs, tensors, strict=True):
        if tensor is not None and tensor.device != first:
            raise ValueError(
                f"{op.name}: expected {arg.name} on {first} like {op.inputs[0].name}, "
                f"got {tensor.device}"
            )


def symbolic_plan(op: Op, args: Sequence[Any]) -> tuple[Plan, Callable[[list[Any]], list[Any]]]:
    """Checks a call on fake tensors. Also gives a function that resolves the plan's shapes."""
    tensors = args[: len(op.inputs)]
    _refuse_devices(op, tensors)
    specs: list[TensorSpec] = [
        None
        if tensor is None
        else (dtype_name(tensor.dtype), [d if type(d) is int else UNKNOWN for d in tensor.shape])
        for tensor in tensors
    ]
    shapes = [() if tensor is None else tensor.shape for tensor in tensors]
    extremes: dict[str, Any] = {"min": torch.sym_min, "max": torch.sym_max}
    plan = library().plan(op, specs, args[len(op.inputs) :])
    return plan, lambda shape: [evaluate(dim, shapes, extremes) for dim in shape]


def _fake(op: Op, *args: Any) -> Any:
    plan, resolve = symbolic_plan(op, args)
    outputs = tuple(
        args[0].new_empty(resolve(shape), dtype=getattr(torch, dtype))
        for shape, dtype in zip(plan.output_shapes, plan.output_dtypes, strict=True)
    )
    return outputs[0] if len(outputs) == 1 else outputs


def _kernel(op: Op) -> Callable[..., Any]:
    count = len(op.inputs)
    has_lists = any(attr.type == "ints" for attr in op.attrs)

    @functools.lru_cache(_CACHED_PLANS)
    def planned(cuda: bool, attrs: tuple[Any, ...], *tensors: Any) -> tuple[Plan, list[Any]]:
        """With each output's shape and dtype. torch parses sizes faster one by one."""
        specs = [tensor and (dtype_name(tensor[0]), tensor[1]) for tensor in tensors]
        plan = library().plan(op, specs, attrs, cuda)
        dtypes = [getattr(torch, dtype) for dtype in plan.output_dtypes]
        return plan, list(zip((shape or [()] for shape in plan.output_shapes), dtypes, strict=True))

    def run(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # A graph break led here. Compiled, this would free its buffers before the launch.
            return torch.compiler.disable(run)(*args)
        device = args[0].device
        specs: list[Any] = []
        dense, pointers = [], []  # `dense` keeps any copies alive
        for tensor in args[:count]:
            if tensor is None:
                specs.append(None)
                pointers.append(0)
                continue
            if tensor.device != device:
                _refuse_devices(op, args[:count])
            dense.append(tensor := tensor.contiguous())
            specs.append((tensor.dtype, tensor.shape))
            pointers.append(tensor.data_ptr())
        attrs = args[count:]
        if has_lists:
            attrs = tuple([tuple(value) if type(value) is list else value for value in attrs])
        cuda = args[0].is_cuda
        plan, results = planned(cuda, attrs, *specs)

        outputs = []
        for shape, dtype in results:
            outputs.append(output := torch.empty(*shape, dtype=dtype, device=device))
            pointers.append(output.data_ptr())
        workspace = 0
        if plan.workspace:
            scratch = torch.empty(plan.workspace, dtype=torch.uint8, device=device)
            workspace = scratch.data_ptr()
        if cuda:
            stream = torch.cuda.current_stream(device.index).cuda_stream
            plan.launch(pointers, workspace, device.index, stream, allows_tf32())
        else:
            plan.launch(pointers, workspace, CPU, 0, False, _GOMP_PARALLEL, torch.get_num_threads())
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return run


def _refuse_traced_attrs(op: Op, args: Sequence[Any]) -> None:
    """`torch.jit.trace` gives sizes as tensors, and would record an attribute as a constant."""
    for attr, value in zip(op.attrs, args[len(op.inputs) :], strict=True):
        if any(map(torch.is_tensor, value if attr.type == "ints" else [value])):
            raise TypeError(
                f"{op.name}: expected {attr.name} to be a Python number, got a tensor or a traced "
                "size, which torch.jit.trace would freeze; if it never changes, convert it first"
            )


def define(name: str, backward: Backward | None = None, saves: Sequence[str] = ()) -> Any:
    """Registers an operator, and gives a function that calls it.

    `backward(saved, *grads)` gives gradients for the leading inputs. `saved` has each attribute and
    each tensor named in `saves`, and `saved.shapes` and `saved.needs` by input name.
    """
    op = library().ops[name]
    _LIBRARY.define(_schema(op), tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call, unused-ignore]
    kernel = _kernel(op)
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, key)
    overload = getattr(torch.ops.opgraft, name).default
    torch.library.register_fake(overload, functools.partial(_fake, op), lib=_LIBRARY)
    transformable = register_gradient(_LIBRARY, overload, op, backward, saves)
    count = len(op.inputs)

    def call(*args: Any) -> Any:
        if is_tracing():
            _refuse_traced_attrs(op, args)
        return transformable(*args) if under_func_grad(*args[:count]) else overload(*args)

    return call
