"""Inputs for `verify` and `bench`: the user's own or generated ones, at several shapes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from .._errors import InputError
from .._onnx.model import EXAMPLE_SHAPES, interface
from .._onnx.tensors import TensorInfo
from ._resizing import resized
from ._runner import check_names, check_shape

Shapes = Mapping[str, Sequence[int]]
Values = Mapping[str, Any]  # arrays by input name
SIZES = ("smallest", "usual", "largest")


@dataclass(frozen=True)
class Sample:
    size: str
    feeds: dict[str, Any]
    guessed: bool  # nobody said that the model takes these shapes


def example_shapes(model: onnx.ModelProto) -> Shapes:
    """Those of the export's example, if the file records them."""
    names = [info.name for info in interface(model)[0]]
    recorded = [entry.value for entry in model.metadata_props if entry.key == EXAMPLE_SHAPES]
    try:
        shapes = [[int(size) for size in shape] for shape in json.loads(recorded[0])]
        return dict(zip(names, shapes, strict=True))
    except (IndexError, TypeError, ValueError):  # absent, or the graph has been edited since
        return {}


def _array(info: TensorInfo, shape: Sequence[int], given: Any) -> Any:
    if given is not None and given.ndim == len(shape) == 0:
        return given  # indexing would make a numpy scalar of it
    if given is not None and given.ndim == len(shape) and (given.size or 0 in shape):
        return resized(given, shape)
    random = np.random.default_rng(list(info.name.encode()))
    values = (
        random.integers(2, size=shape)
        if info.dtype.kind in "biu"
        else random.standard_normal(shape, np.float32)
    )
    return np.asarray(values).astype(info.dtype)


def _usual_shape(info: TensorInfo, *known: Shapes) -> Sequence[int]:
    if info.shape is not None and all(isinstance(size, int) for size in info.shape):
        known = (*known[:2], {info.name: [int(size) for size in info.shape]})
    for shapes in known:
        if info.name in shapes:
            return shapes[info.name]
    raise InputError(f"input {info} is dynamic; give it with --input, or its shape with --shapes")


def samples(
    inputs: Sequence[TensorInfo],
    given: Mapping[str, Any],
    asked: Mapping[str, Shapes],
    known: Mapping[str, Shapes],
    sizes: Sequence[str] = ("usual", "smallest", "largest"),
    values: Mapping[str, Values] | None = None,
) -> list[Sample]:
    """The usual shapes first. `asked` has the user's shapes by size, and `known` the file's own.

    Where neither has one, the smallest is a dynamic first axis of 1, and the largest has every
    dynamic axis doubled. `values` has, by size, the inputs that cannot be random as they set a
    shape. What the user gives comes before them.
    """
    check_names("input", [*given, *(name for shapes in asked.values() for name in shapes)], inputs)
    for info in (info for info in inputs if info.name in given):
        check_shape(info, given[info.name].shape)
        if given[info.name].dtype != info.dtype:
            raise InputError(
                f"expected {info.name} to be {info.dtype}, got {given[info.name].dtype}"
            )
    own = {name: array.shape for name, array in given.items()}
    usual = {
        i.name: _usual_shape(i, asked.get("usual", {}), own, known.get("usual", {})) for i in inputs
    }

    def guess(info: TensorInfo, size: str) -> list[int]:
        pairs = enumerate(zip(info.shape or usual[info.name], usual[info.name], strict=False))
        if size == "largest":
            return [2 * have if isinstance(dim, str) else have for _, (dim, have) in pairs]
        return [1 if isinstance(dim, str) and axis == 0 else have for axis, (dim, have) in pairs]

    found: dict[tuple[Any, ...], Sample] = {}
    for size in sizes:
        stated = {**known.get(size, {}), **asked.get(size, {})} if size != "usual" else usual
        shapes = (
            {**usual, **stated} if stated else {info.name: guess(info, size) for info in inputs}
        )
        for info in inputs:
            check_shape(info, shapes[info.name])
        arrays = {**(values or {}).get(size, {}), **given}
        key = (
            *(tuple(shapes[info.name]) for info in inputs),
            *(array.tobytes() for name, array in arrays.items() if name not in given),
        )
        if key not in found:
            feeds = {i.name: _array(i, shapes[i.name], arrays.get(i.name)) for i in inputs}
            found[key] = Sample(size, feeds, guessed=not stated and bool(inputs))
    return list(found.values())
