"""Every operator that is installed: our own, and those of extensions.

An extension is a package that an entry point names. Finding its operators loads its core library,
and imports none of its Python, so that a runner or a server needs no torch for it.
"""

import functools
import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

from . import _operators
from ._errors import UnavailableError, require_module, summary
from ._libraries import PACKAGE, core_library
from ._native import DOMAIN, Library, Op, library

ENTRY_POINTS = "opgraft.extensions"
# ONNX Runtime has operators of its own in these.
RUNTIME_DOMAINS = ("ai.onnx", "ai.onnx.ml", "com.microsoft")

_log = logging.getLogger("opgraft")


@dataclass(frozen=True)
class Extension:
    """It has a library, or else a problem."""

    library: Library | None = None
    problem: str = ""


def is_standard_type(node_type: str) -> bool:
    """TensorRT's parser takes such a node for ONNX's own operator, whatever its domain."""
    return bool(import_module("onnx.defs").has(node_type))


def _load(package: str, owners: dict[str, str]) -> Library:
    """`owners` has the package that holds each domain so far."""
    if not package.isidentifier() or package == PACKAGE:
        raise UnavailableError("its entry point has to name a top-level package of its own")
    loaded = Library(core_library(package))
    if loaded.package != package:
        raise UnavailableError(f"its library was built for the package {loaded.package}")
    if owner := owners.get(loaded.domain):
        raise UnavailableError(
            f"its domain {loaded.domain} belongs to {owner}; give it another DOMAIN in its "
            "CMakeLists.txt, or uninstall one of the two"
        )
    if standard := next(filter(is_standard_type, loaded.by_node_type), None):
        raise UnavailableError(
            f"{standard} is an operator of ONNX itself; choose another onnx_type"
        )
    return loaded


@functools.cache
def extensions() -> dict[str, Extension]:
    """By package. One that cannot be used is reported once, and the others stay as they are."""
    owners = {DOMAIN: PACKAGE} | dict.fromkeys(RUNTIME_DOMAINS, "ONNX Runtime")
    found = {}
    for package in sorted({each.value for each in metadata.entry_points(group=ENTRY_POINTS)}):
        try:
            loaded = _load(package, owners)
        except (ImportError, OSError, AttributeError, ValueError) as error:
            problem = f"the extension {package} cannot be used: {summary(error)}"
            found[package] = Extension(problem=problem)
            _log.warning("%s", problem)
        else:
            owners[loaded.domain], found[package] = package, Extension(loaded)
    return found


def libraries() -> list[Library]:
    return [library(), *(each.library for each in extensions().values() if each.library)]


def library_of(package: str) -> Library:
    if package == PACKAGE:
        return library()
    extension = extensions().get(package)
    if extension is None:
        raise UnavailableError(f"the extension {package} is not installed")
    if extension.library is None:
        raise UnavailableError(extension.problem)
    return extension.library


def operators() -> dict[tuple[str, str, int], Op]:
    """Those that have a node, by domain, type and version."""
    return {
        (each.domain, op.onnx_type, op.version): op
        for each in libraries()
        for op in each.ops.values()
        if op.onnx_type
    }


def find(domain: str, node_type: str) -> Op | None:
    if not domain:
        return None
    among = [library()] if domain == DOMAIN else libraries()
    return next((each.by_node_type.get(node_type) for each in among if each.domain == domain), None)


def _import_part(package: str, folder: str, name: str) -> ModuleType | None:
    module = f"{package}._operators.{folder}.{name}"
    try:
        return import_module(module)
    except Exception as error:  # an extension's code may raise anything
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return None
        if package == PACKAGE:
            raise
        require_module("torch", "export")  # without which no extension's Python runs
        raise UnavailableError(
            f"the extension {package} fails to import ({type(error).__name__}: {summary(error)})"
        ) from error


def part(op: Op, name: str) -> ModuleType | None:
    """One module of the operator's Python folder, if it has it. `_operators` lists the names."""
    return _import_part(op.library.package, op.folder, name)


def built_in_parts(name: str) -> list[ModuleType]:
    folders = (each.name for each in pkgutil.iter_modules(_operators.__path__) if each.ispkg)
    return [module for each in folders if (module := _import_part(PACKAGE, each, name))]


@functools.cache
def converters() -> dict[str, Callable[[Any], Any]]:
    """For other tools' nodes, by type. Those in `compat` make standard nodes."""
    modules = [*built_in_parts("foreign"), import_module(".compat._mmdeploy", PACKAGE)]
    return {name: each for module in modules for name, each in module.CONVERTERS.items()}


def define_in_pytorch() -> None:
    """Registers every operator in `torch.ops`, as a saved program needs."""
    import_module(".ops", PACKAGE)
    for each in libraries()[1:]:
        try:
            for op in each.ops.values():
                part(op, "function")
        except UnavailableError as error:
            _log.warning("%s", error)


def advice_on_exporting(model: object) -> str:
    """What `compat` has to say of a model from a library that it knows. It is usually empty."""
    advice: str = import_module(".compat.detectors._adapters", PACKAGE).advice_on(model)
    return advice
