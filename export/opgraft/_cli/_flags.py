"""Flags that name a model's inputs."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .._errors import InputError, summary
from .._files import require_file

if TYPE_CHECKING:
    from numpy.typing import NDArray


_SHAPE = "NAME:1x3x224x224"
_Many = list[str] | None

Inputs = Annotated[_Many, typer.Option(metavar="NAME=FILE.npy", help="An input's values.")]
MinShapes = Annotated[
    _Many, typer.Option("--min-shapes", "--minShapes", metavar=_SHAPE, help="The smallest shapes.")
]
OptShapes = Annotated[
    _Many,
    typer.Option(
        "--opt-shapes", "--optShapes", "--shapes", metavar=_SHAPE, help="The usual shapes."
    ),
]
MaxShapes = Annotated[
    _Many, typer.Option("--max-shapes", "--maxShapes", metavar=_SHAPE, help="The largest shapes.")
]


def _entries(flag: str, items: Iterable[str], pattern: str, form: str) -> Iterator[tuple[str, ...]]:
    for item in items:
        found = re.fullmatch(pattern, item.strip(), re.IGNORECASE)
        if not found:
            raise InputError(f"expected {flag} as {form}, got {item!r}")
        name, *rest = found.groups()
        yield name.strip().strip("'"), *rest


def _split(values: Iterable[str] | None) -> list[str]:
    return [item for value in values or () for item in value.split(",")]


def _by_name(flag: str, entries: Iterable[tuple[str, ...]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in entries:
        if name in found:
            raise InputError(f"{flag} names {name} twice")
        found[name] = value
    return found


def shapes(flag: str, values: Iterable[str] | None) -> dict[str, tuple[int, ...]]:
    """As trtexec spells them: x:1x3x224x224,mask:1x56x56."""
    entries = _entries(flag, _split(values), r"(.+):\s*(\d+(?:x\d+)*)", _SHAPE)
    texts = _by_name(flag, entries)
    return {name: tuple(map(int, text.lower().split("x"))) for name, text in texts.items()}


def dynamic_axes(values: Iterable[str] | None) -> dict[str, dict[int, str]]:
    axes: dict[str, dict[int, str]] = {}
    pattern, form = r"(.+):\s*(\d+)(?:=(\w+))?", "NAME:AXIS or NAME:AXIS=LABEL"
    for name, axis, label in _entries("--dynamic", _split(values), pattern, form):
        axes.setdefault(name, {})[int(axis)] = label or f"{name}_{axis}"
    return axes


def arrays(values: Iterable[str] | None) -> "dict[str, NDArray[Any]]":
    import numpy as np

    from ..runtime._arrays import restore_bfloat16

    loaded = {}
    entries = _entries("--input", values or (), r"(.+?)=(.+)", "NAME=FILE.npy")
    for name, path in _by_name("--input", entries).items():
        with require_file(path).open("rb") as file:
            try:
                array = np.lib.format.read_array(file, allow_pickle=False)
            except (ValueError, EOFError, MemoryError) as error:
                raise InputError(f"{path} is not a whole .npy array: {summary(error)}") from error
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        loaded[name] = native.view(restore_bfloat16(native.dtype))
    return loaded
