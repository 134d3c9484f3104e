"""Captures a model's graph without changing the model."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as symbolic_config
from torch.utils import _pytree as pytree

from .._errors import InputError
from ..compat.mmcv._capture import capturable as mmcv_capturable
from ._branches import Branch, branches_in
from ._diagnosis import quiet_torch, refuse_capture
from ._named_sizes import tied_by_name


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    reference: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    branches: tuple[Branch, ...] = ()

    def leaves(self) -> list[Any]:
        """The example's values, one for each of the program's user inputs."""
        return pytree.tree_leaves((self.args, self.kwargs))

    def fed(self, leaves: list[Any]) -> list[Any]:
        """Those that are inputs of the ONNX file. The rest are constants in it."""
        names = self.program.graph_signature.user_inputs
        values = {node.name: node.meta.get("val") for node in self.program.graph.nodes}
        return [
            leaf
            for leaf, name in zip(leaves, names, strict=True)
            if isinstance(leaf, torch.Tensor) or isinstance(values.get(str(name)), torch.SymInt)
        ]

    def call(self, function: Callable[..., Any], leaves: list[Any]) -> Any:
        """Calls `function` on copies of `leaves`, since a model may write to its inputs."""
        copies = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(
            copies, pytree.tree_structure((self.args, self.kwargs))
        )
        return function(*args, **kwargs)


@contextmanager
def in_eval_mode(model: object) -> Iterator[None]:
    if not isinstance(model, torch.nn.Module):
        yield
        return
    modes = [(module, module.training) for module in model.modules()]
    try:
        if any(training for _, training in modes):
            model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def sizes_of_one_stay_dynamic() -> Any:
    """By default torch fixes any dimension that is 1 in the example, as a batch often is."""
    return symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def capture(
    model: torch.nn.Module | ExportedProgram,
    args: Any,
    kwargs: dict[str, Any] | None,
    dynamic_shapes: Any,
) -> Captured:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("an exported program has fixed which dimensions are dynamic")
        if args is None and kwargs is None:
            if not model.example_inputs:
                raise InputError("the exported program has no example inputs; give some")
            args, kwargs = model.example_inputs
    elif not isinstance(model, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module to export, got {type(model).__name__}")
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    kwargs = dict(kwargs or {})
    if isinstance(model, ExportedProgram):
        return Captured(model, model.module(), args, kwargs)
    dims = pytree.tree_map_only(str, lambda _: torch.export.Dim.DYNAMIC, dynamic_shapes)
    export = functools.partial(torch.export.export, model, args, kwargs, dynamic_shapes=dims)
    with (
        torch.no_grad(),
        sizes_of_one_stay_dynamic(),
        mmcv_capturable(),
        tied_by_name(model, dynamic_shapes),
        quiet_torch(),
    ):
        try:
            program = export()
        except Exception as error:  # the user's forward ran, and may raise anything
            refuse_capture(model, error, export)
    return Captured(program, model, args, kwargs, branches_in(program, dynamic_shapes))
