"""What `opgraft export` exports: the model of a factory or a config, or a .pt2 file."""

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
from ..graph._library_model import LibraryModel
from ..runtime._arrays import BFLOAT16
from . import _config_source, _example_pictures
from ._checkpoint import load_checkpoint


@dataclass
class Source:
    model: Any
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    renamed: list[str] | None = None  # input names that are not forward's own
    picture_size: tuple[int, int] | None = None  # as a config's test pipeline has it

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
        raise InputError(
            f"expected MODULE:FACTORY, FILE.py:FACTORY, CONFIG.py or FILE.pt2, got {source!r}"
        )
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


def _set_picture_example(
    loaded: Source,
    shapes: Mapping[str, Any],
    arrays: Mapping[str, Any],
    picture: tuple[str, Path] | None,
) -> None:
    preparation = loaded.model.preparation if isinstance(loaded.model, LibraryModel) else None
    made = {}
    if picture:
        name, path = picture
        if others := shapes.keys() - {name}:
            raise InputError(f"--shape names {min(others)}, but the picture is for {name}")
        made[name] = _example_pictures.from_file(
            path, preparation, shapes.get(name), loaded.picture_size
        )
    elif not arrays:
        made = {n: _example_pictures.made_up(shape, preparation) for n, shape in shapes.items()}
    _set_example(loaded, {n: s for n, s in shapes.items() if n not in made}, {**arrays, **made})


def load_source(
    source: str,
    checkpoint: Path | None,
    shapes: Mapping[str, Any],
    arrays: Mapping[str, Any],
    output: Path,
    checkpoint_key: str | None = None,
    picture: tuple[str, Path] | None = None,
    max_detections: int | None = None,
) -> Source:
    is_config = source.lower().endswith(_config_source.SUFFIXES)
    if max_detections is not None and not is_config:
        raise InputError("--max-detections is for a config; a factory passes it to deployable")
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
    elif is_config:
        model, size = _config_source.load_config(
            Path(source), output, checkpoint, checkpoint_key, max_detections
        )
        _protect_modules(output)
        loaded = Source(model, picture_size=size)
        if size and not (shapes or arrays or picture):
            shapes = {"images": (1, 3, *size)}
        if not (shapes or arrays or picture):
            layout = getattr(model, "layout", "[B, 3, H, W]")
            raise InputError(f"{source} gives no input size; add --shape for images {layout}")
    else:
        loaded = _from_factory(source, output)
        if checkpoint:
            load_checkpoint(loaded.model, checkpoint, checkpoint_key)
        if loaded.args is None and not (shapes or arrays or picture):
            raise InputError(
                f"{source} gives no example input; add --shape NAME:1x3x224x224 or "
                "--input NAME=FILE.npy, or return (module, args)"
            )
    if picture or (shapes and isinstance(loaded.model, LibraryModel)):
        _set_picture_example(loaded, shapes, arrays, picture)
    elif shapes or arrays:
        _set_example(loaded, shapes, arrays)
    return loaded
