"""Captures a model's graph without changing the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag
from torch.utils import _pytree as pytree

from .._errors import InputError
from .._torch.exporting import quiet_torch, recurrent_layers_as_loops, sizes_of_one_stay_dynamic
from ._branches import Branch, branches_in, holds_for_one_image
from ._diagnosis import refuse_capture
from ._kept_dynamic import sizes_kept_dynamic
from ._library_model import LibraryModel
from ._named_sizes import tied_by_name
from ._patches import other_libraries_patched


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    reference: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    branches: tuple[Branch, ...] = ()

    @property
    def runs_as_exported(self) -> bool:
        """Whether the model may compute something else in an export, and can be run that way.

        `torch.onnx.ops.symbolic` stands for a node, and gives only zeros.
        """
        modules = self.program.graph_module.modules()
        nodes = (
            node for each in modules if isinstance(each, GraphModule) for node in each.graph.nodes
        )
        symbolic = any(getattr(node.target, "namespace", "") == "onnx_symbolic" for node in nodes)
        return not symbolic and not isinstance(self.reference, GraphModule)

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


def in_onnx_export(function: Callable[..., Any]) -> Callable[..., Any]:
    """While it runs, `torch.onnx.is_in_onnx_export()` is true."""
    flagged: Callable[..., Any] = set_onnx_exporting_flag(function)
    return flagged


def _by_dynamo(export: Callable[..., ExportedProgram]) -> ExportedProgram | None:
    """torch.onnx's second try. It reads the bytecode, and so follows NumPy, among other things."""
    try:
        return export(strict=True)
    except Exception:  # the first failure says more
        return None


def _dynamic_axes(dims: Any) -> set[int]:
    """Those that `dims` gives a model with one input."""
    inputs = list(dims.values()) if isinstance(dims, dict) else dims
    if not isinstance(inputs, list | tuple) or len(inputs) != 1:
        return set()
    axes = dict(enumerate(inputs[0])) if isinstance(inputs[0], list | tuple) else inputs[0]
    return {
        axis
        for axis, dim in (axes.items() if isinstance(axes, dict) else ())
        if not isinstance(dim, int | None) and dim != torch.export.Dim.STATIC
    }


def _several(images: torch.Tensor) -> torch.Tensor:
    """Given one image, some of torch's shape rules put a 1 in place of the dynamic batch."""
    return torch.cat([images, images])


def _first_that_captures(
    model: torch.nn.Module, export: Callable[..., ExportedProgram]
) -> ExportedProgram:
    try:
        return export()
    except Exception as error:  # the user's forward ran, and may raise anything
        if (traced := _by_dynamo(export)) is None:
            refuse_capture(model, error, export)
        return traced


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
    example, doubled = (args, kwargs), False
    if isinstance(model, LibraryModel):
        if not model.any_size and _dynamic_axes(dims) - {0}:
            raise InputError(
                "this model's own code fixes the size of its pictures; make only the batch dynamic"
            )
        if doubled := 0 in _dynamic_axes(dims) and len(pytree.tree_leaves(example)[0]) == 1:
            example = pytree.tree_map_only(torch.Tensor, _several, example)

    @in_onnx_export
    def export(strict: bool = False) -> ExportedProgram:
        with sizes_kept_dynamic(model) if dims and not strict else nullcontext():
            return torch.export.export(model, *example, dynamic_shapes=dims, strict=strict)

    with (
        torch.no_grad(),
        sizes_of_one_stay_dynamic(),
        other_libraries_patched(),
        tied_by_name(model, dynamic_shapes),
        quiet_torch(),
        recurrent_layers_as_loops(bool(dynamic_shapes)),
    ):
        program = _first_that_captures(model, export)
        if doubled and not holds_for_one_image(program, dynamic_shapes):
            example = args, kwargs
            program = _first_that_captures(model, export)
    return Captured(program, model, args, kwargs, branches_in(program, dynamic_shapes))
