"""All that we use of torch beyond its public API. No other module touches any of it.

Each name in `_INTERNALS` can be imported from here. Whatever a release of torch has renamed is an
error that names it.
"""

import functools
import logging
import operator
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from traceback import FrameSummary
from typing import TYPE_CHECKING, Any

import torch

from .._core.errors import UnavailableError, debugging
from .._core.patching import Patch, patched

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

    BatchNormBase = _BatchNorm
    NormBase = _NormBase

# torch.export flattens inputs and outputs with it, and libraries register their classes there.
_PYTREE = "torch.utils._pytree"
_SYMBOLIC = "torch.fx.experimental.symbolic_shapes"
_INTERNALS = {
    **{name: f"{_PYTREE}:{name}" for name in ("keystr", "tree_flatten_with_path", "tree_leaves")},
    **{name: f"{_PYTREE}:{name}" for name in ("tree_map_only", "tree_structure", "tree_unflatten")},
    "DataDependentError": f"{_SYMBOLIC}:GuardOnDataDependentSymNode",
    "has_free_unbacked_symbols": f"{_SYMBOLIC}:has_free_unbacked_symbols",
    "has_static_value": f"{_SYMBOLIC}:has_static_value",
    "statically_known_true": f"{_SYMBOLIC}:statically_known_true",
    "get_signature_for_torch_op": "torch.fx.operator_schemas:get_signature_for_torch_op",
    # Other libraries find batch norms by the first. The second has only their parameters.
    "BatchNormBase": "torch.nn.modules.batchnorm:_BatchNorm",
    "NormBase": "torch.nn.modules.batchnorm:_NormBase",
    # A decorator, and the only way to make torch.onnx.is_in_onnx_export() true in torch.export.
    "in_onnx_export": "torch.onnx._internal.exporter._flags:set_onnx_exporting_flag",
    "assume": "torch:_check",  # tells torch.export a fact about a size
    "shape_as_tensor": "torch:_shape_as_tensor",  # which mmdetection calls
}
_LOGGERS = ("torch", "onnxscript", "onnx_ir")


def _lacks(name: str) -> UnavailableError:
    return UnavailableError(
        f"opgraft needs {name}, which torch {torch.__version__} does not have; upgrade opgraft, or "
        "use an earlier torch"
    )


def _resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise _lacks(name.replace(":", ".")) from error


def _read(owner: object, path: str) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError as error:
        raise _lacks(f"{type(owner).__name__}.{path}") from error


def __getattr__(name: str) -> Any:
    if name not in _INTERNALS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _resolve(_INTERNALS[name])


def expression(size: torch.SymInt | torch.SymBool) -> Any:
    """As sympy has it."""
    return _read(size, "node.expr")


def example_size(size: torch.SymInt) -> int | None:
    """None for a size that depends on data."""
    hint = _read(size, "node.hint")
    return None if hint is None else int(hint)


def asserted_facts(size: torch.SymInt) -> list[Any]:
    """The sympy expressions that the size's graph asserts as it runs."""
    asserts = _read(size, "node.shape_env.deferred_runtime_asserts").values()
    return [_read(each, "expr") for group in asserts for each in group]


def fake_mode_of(tensor: torch.Tensor) -> Any:
    return _read(tensor, "fake_mode")


def as_fake(mode: Any, tensor: torch.Tensor) -> Any:
    return _read(mode, "from_tensor")(tensor, static_shapes=True)


@contextmanager
def without_guards(mode: Any) -> Iterator[None]:
    """For calls on a graph's fake tensors. A guard would tie the file to the example's sizes."""
    with mode, ExitStack() as stack:
        if sizes := _read(mode, "shape_env"):
            stack.enter_context(_read(sizes, "suppress_guards")())
        yield


def _guards(program: torch.export.ExportedProgram) -> list[tuple[Any, FrameSummary]]:
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for value in values for size in getattr(value, "shape", [value])]
    symbolic = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    guards = () if symbolic is None else _read(symbolic, "node.shape_env.guards")
    found = [(_read(each, "expr"), _read(each, "sloc.framework_loc")) for each in guards]
    return [(condition, frame) for condition, frame in found if isinstance(frame, FrameSummary)]


class _Branching(torch.nn.Module):
    """A model that branches on a size."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 1 if x.shape[0] > 3 else x


@functools.cache
def _require_guards_to_show() -> None:
    """If torch recorded them in another way, every branch would go unchecked."""
    dims = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(
        _Branching(), (torch.zeros(5),), dynamic_shapes=dims, strict=False
    )
    if all(frame.filename != __file__ for _, frame in _guards(program)):
        raise _lacks("the line at which a model tests a dynamic size")


def guards_of(program: torch.export.ExportedProgram) -> list[tuple[Any, FrameSummary]]:
    """Each condition on dynamic sizes that was tested in the capture, in sympy, and where."""
    _require_guards_to_show()
    return _guards(program)


def is_literal(node: torch.fx.Node) -> bool:
    """Whether it is a tensor that `forward` makes from numbers."""
    return node.op == "placeholder" and node.name.startswith("c_lifted_tensor")


@contextmanager
def quiet_torch() -> Iterator[None]:
    """torch logs, and prints whole graphs, beside an error that the caller already gets."""
    names = [
        name for name in list(logging.root.manager.loggerDict) if name.split(".")[0] in _LOGGERS
    ]
    patches = [Patch(logging.getLogger(name), "disabled", True) for name in names]
    for printer in ("torch.export._trace", "torch.fx.graph_module"):
        patches.append(Patch(_resolve(printer), "print", lambda *_, **__: None, adds=True))
    with patched([] if debugging() else patches), ExitStack() as stack:
        for logger in map(logging.getLogger, () if debugging() else _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)  # for the loggers of modules that are imported later
        yield


def sizes_of_one_stay_dynamic() -> Any:
    """By default torch fixes any dimension that is 1 in the example, as a batch often is."""
    settings = _resolve("torch.fx.experimental._config")
    _read(settings, "backed_size_oblivious")
    return settings.patch(backed_size_oblivious=True)


@contextmanager
def recurrent_layers_as_loops(wanted: bool) -> Iterator[None]:
    """Otherwise an LSTM or a GRU fixes its sequence's length, in each pass over the program."""
    with ExitStack() as stack:
        for layer in ("lstm", "gru") if wanted else ():
            name = f"torch.export._patches:register_{layer}_while_loop_decomposition"
            stack.enter_context(_resolve(name)())
        yield


def writes_to(tensor: torch.Tensor) -> int | None:
    """How often it was changed in place. torch does not count that in inference mode."""
    return None if tensor.is_inference() else tensor._version
