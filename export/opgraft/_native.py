"""The compiled core, through ctypes: operator descriptors, shape rules and launches."""

import ctypes
import functools
import json
import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ._libraries import core_library

DOMAIN = "ai.opgraft"
DOMAIN_VERSION = 1
CPU = -1  # in place of a CUDA ordinal
UNKNOWN = -1  # in place of a dimension

# ONNX's numbers for the dtypes that kernels take.
DTYPE_CODES = {
    "float32": 1,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "bfloat16": 16,
}

_FAULTS = {1: ValueError, 2: TypeError, 3: IndexError, 4: RuntimeError}
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
}

# A dtype's name and a shape, or None for an absent input.
TensorSpec = tuple[str, Sequence[int]] | None


@dataclass(frozen=True)
class Arg:
    name: str
    doc: str
    when_absent: float | None


@dataclass(frozen=True)
class Attr:
    name: str
    doc: str
    type: str  # "int", "float" or "ints"
    length: int


@dataclass(frozen=True)
class Op:
    """An operator's descriptor, as kernels/core/op.h defines it."""

    index: int
    name: str
    onnx_type: str | None
    version: int
    doc: str
    fusable: bool
    inputs: list[Arg]
    outputs: list[Arg]
    attrs: list[Attr]
    signatures: list[list[str]]


class Plan:
    """A checked call. It can be launched if every dimension was known."""

    def __init__(self, library: "Library", op: Op, handle: int, text: bytes) -> None:
        described = json.loads(text)
        self.input_shapes: list[list[Any]] = described["inputs"]
        self.output_shapes: list[list[Any]] = described["outputs"]
        self.output_dtypes: list[str] = described["dtypes"]
        self.workspace: int = described["workspace"]
        self._library = library
        self._handle = handle
        self._pack = struct.Struct(f"PqPqPNP{len(op.inputs) + len(op.outputs)}P").pack
        weakref.finalize(self, library.c.opgraft_release, handle).atexit = False

    def launch(
        self,
        pointers: Sequence[int],
        workspace: int,
        device: int = CPU,
        stream: int = 0,
        tf32: bool = False,
        gomp_parallel: int = 0,
        threads: int = 1,
    ) -> None:
        """`pointers` are the inputs' addresses, 0 where absent, and then the outputs'."""
        packed = self._pack(
            self._handle, device, stream, tf32, gomp_parallel, threads, workspace, *pointers
        )
        if fault := self._library.c.opgraft_launch(packed):
            self._library.raise_fault(fault)


class Library:
    def __init__(self, path: str) -> None:
        self.c = ctypes.CDLL(path)
        self.c.opgraft_last_error.restype = ctypes.c_char_p
        self.c.opgraft_release.argtypes = [ctypes.c_void_p]
        text = ctypes.c_char_p()
        if fault := self.c.opgraft_describe(ctypes.byref(text)):
            self.raise_fault(fault)
        described = json.loads(text.value or b"")
        self.cuda: str | None = described["cuda"]
        self.cpu: str = described["cpu"]
        self.ops: dict[str, Op] = {}
        for index, op in enumerate(described["ops"]):
            for field, kind in (("inputs", Arg), ("outputs", Arg), ("attrs", Attr)):
                op[field] = [kind(**item) for item in op[field]]
            self.ops[op["name"]] = Op(index, **op)
        self.onnx_ops = {op.onnx_type: op for op in self.ops.values() if op.onnx_type}

    def raise_fault(self, fault: int) -> NoReturn:
        raise _FAULTS[fault](self.c.opgraft_last_error().decode(errors="replace"))

    def plan(
        self, op: Op, tensors: Sequence[TensorSpec], attrs: Sequence[Any], cuda: bool = False
    ) -> Plan:
        """Checks a call and works out its outputs. Attributes come in the descriptor's order."""
        words: list[int] = []
        for arg, tensor in zip(op.inputs, tensors, strict=True):
            if tensor is None:
                words += [0, 0]
            elif tensor[0] in DTYPE_CODES:
                words += [DTYPE_CODES[tensor[0]], len(tensor[1]), *tensor[1]]
            else:
                raise TypeError(f"{op.name}: {arg.name} cannot be {tensor[0]}")
        values: list[float] = []
        for attr, value in zip(op.attrs, attrs, strict=True):
            items = list(value) if attr.type == "ints" else [value]
            if len(items) != attr.length:
                raise ValueError(f"{op.name}: expected {attr.length} {attr.name}, got {items}")
            values += items
        handle, text = ctypes.c_void_p(), ctypes.c_char_p()
        if fault := self.c.opgraft_plan(
            op.index,
            (ctypes.c_int64 * len(words))(*words),
            (ctypes.c_double * len(values))(*values),
            len(values),
            cuda,
            ctypes.byref(handle),
            ctypes.byref(text),
        ):
            self.raise_fault(fault)
        return Plan(self, op, handle.value or 0, text.value or b"")


@functools.cache
def library() -> Library:
    return Library(core_library())


def evaluate(
    dim: Any, shapes: Sequence[Sequence[Any]], extremes: dict[str, Callable[[Any, Any], Any]]
) -> Any:
    """A plan's dimension, given the inputs' shapes. `extremes` supplies "min" and "max"."""
    if isinstance(dim, int):
        return dim
    kind, left, right = dim
    if kind == "input":
        return shapes[left][right]
    operation = _ARITHMETIC.get(kind) or extremes[kind]
    return operation(evaluate(left, shapes, extremes), evaluate(right, shapes, extremes))
