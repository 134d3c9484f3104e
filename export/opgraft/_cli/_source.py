"""What `opgraft export` exports: a factory's module with its checkpoint, or a .pt2 file."""

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import ops  # noqa: F401  (a .pt2 file may call them)
from .._errors import InputError, summary
from .._files import require_distinct, require_file
from .._registry import define_in_pytorch
from ..runtime._arrays import BFLOAT16
from ._checkpoint import load_checkpoint


@dataclass
class Source:
    model: Any
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    renamed: list[str] | None = None  # input names that are not forward's own

    def dynamic_shapes(self, axes: Mapping[str, dict[int, str]]) -> Any:
        if not axes:
            return None
        if not isinstance(self.model, torch.nn.Module):
            raise InputError("a .pt2 file has fixed which dimensions are dynamic; drop --dynamic")
        args = self.args or ()
        values = dict(zip(self.renamed or _parameters(self.model), args, strict=False))
        values |= self.kwargs or {}
        for name, chosen in axes.items():
            if not isinstance(values.get(name), torch.Tensor):
                raise InputError(f"--dynamic names {name}, but the inputs are {', '.join(values)}")
            if max(chosen) >= values[name].dim():
                raise InputError(
                    f"--dynamic names axis {max(chosen)} of {name}, "
                    f"which has {values[name].dim()} axes"
                )
        return tuple(axes.get(name) for name in values)


def _parameters(model: torch.nn.Module) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def _import(name: str) -> Any:
    if not name.lower().endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(name)
    path = require_file(name).resolve()
    sys.path.insert(0, str(path.parent))
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
    spec = importlib.util.spec_from_loader(path.stem, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    loader.exec_module(module)
    return module


def _from_factory(source: str, output: Path) -> Source:
    module, _, factory = source.rpartition(":")
    if not module or not factory:
        raise InputError(f"expected MODULE:FACTORY, FILE.py:FACTORY or FILE.pt2, got {source!r}")
    if module.lower().endswith(".py"):
        require_distinct(Path(module), output)
    try:
        made = functools.reduce(getattr, factory.split("."), _import(module))()
    except InputError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{source} failed: {type(error).__name__}: {summary(error)}") from error
    _protect_modules(output)
    parts = made if isinstance(made, tuple) else (made,)
    if not 1 <= len(parts) <= 3 or not isinstance(parts[0], torch.nn.Module):
        raise InputError(
            f"expected {source} to return a module, (module, args) or (module, args, kwargs), "
            f"got {type(made).__name__}"
        )
    loaded = Source(*parts)
    if loaded.args is not None:
        loaded.args = (
            tuple(loaded.args) if isinstance(loaded.args, tuple | list) else (loaded.args,)
        )
    return loaded


def _protect_modules(output: Path) -> None:
    """The factory's own module, and all that it has imported."""
    if os.path.exists(os.path.realpath(output)):
        for module in list(sys.modules.values()):
            # Not by getattr, which makes a lazy module import itself.
            if isinstance(file := inspect.getattr_static(module, "__file__", None), str):
                require_distinct(Path(file), output)


def _tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _set_example(loaded: Source, shapes: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    module = isinstance(loaded.model, torch.nn.Module)
    weights = loaded.model.state_dict() if module else loaded.model.state_dict
    floats = (w for w in weights.values() if torch.is_tensor(w) and w.is_floating_point())
    like = next(floats, torch.empty(0))
    if both := set(shapes) & set(arrays):
        raise InputError(f"both --shape and --input name {', '.join(sorted(both))}")
    generator = torch.Generator().manual_seed(0)
    example = {n: torch.randn(shape, generator=generator).to(like) for n, shape in shapes.items()}
    example |= {name: _tensor(array).to(like.device) for name, array in arrays.items()}
    known = _parameters(loaded.model) if module else loaded.model.graph_signature.user_inputs
    if set(example) == set(known[: len(example)]):
        loaded.args, loaded.kwargs = tuple(example[name] for name in known[: len(example)]), None
    elif set(example) <= set(known):
        loaded.args, loaded.kwargs = (), {name: example[name] for name in known if name in example}
    elif len(example) == 1:
        loaded.args, loaded.kwargs, loaded.renamed = tuple(example.values()), None, list(example)
    else:
        raise InputError(f"the model's inputs are {', '.join(known)}; got {', '.join(example)}")


def load_source(
    source: str,
    checkpoint: Path | None,
    shapes: Mapping[str, Any],
    arrays: Mapping[str, Any],
    output: Path,
    checkpoint_key: str | None = None,
) -> Source:
    if checkpoint:
        require_distinct(require_file(checkpoint), output)
    elif checkpoint_key is not None:
        raise InputError("expected --checkpoint with --checkpoint-key")
    if source.lower().endswith(".pt2"):
        if checkpoint:
            raise InputError("a .pt2 file holds its own weights; drop --checkpoint")
        require_distinct(path := require_file(source), output)
        define_in_pytorch()
        try:
            with path.open("rb") as file:
                loaded = Source(torch.export.load(file))
        except Exception as error:
            raise InputError(
                f"{source} is truncated or is not an exported program: {summary(error)}"
            ) from error
    else:
        loaded = _from_factory(source, output)
        if checkpoint:
            load_checkpoint(loaded.model, checkpoint, checkpoint_key)
        if loaded.args is None and not shapes and not arrays:
            raise InputError(
                f"{source} gives no example input; add --shape NAME:1x3x224x224 or "
                "--input NAME=FILE.npy, or return (module, args)"
            )
    if shapes or arrays:
        _set_example(loaded, shapes, arrays)
    return loaded
