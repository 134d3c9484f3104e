"""Where in a model something went wrong: a module, and a line of its code."""

import inspect
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from ..._core.errors import causes
from ..._torch.internals import expression, keystr, tree_flatten_with_path

_Stack = Sequence[tuple[FrameType, int]]  # the innermost frame is last

_OURS = tuple(path + os.sep for path in [*torch.__path__, *sys.modules["opgraft"].__path__])
_STANDARD, _INSTALLED = (sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))


@dataclass(frozen=True)
class Place:
    """A module of a model, and a line of its code."""

    module: str = "the model"
    file: str = ""
    line: int = 0

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.module} at {self.file}:{self.line}" if self.file else self.module


def is_the_users(file: str) -> bool:
    """Or their libraries'. What torch generates has a name such as <eval_with_key>."""
    standard = file.startswith(_STANDARD) and not file.startswith(_INSTALLED)
    return not (standard or file.startswith((*_OURS, "<eval_with_key", "<frozen")))


def _is_model_code(frame: FrameType) -> bool:
    code = frame.f_code
    in_a_layer = code.co_name == "forward" and f"{os.sep}nn{os.sep}" in code.co_filename
    return in_a_layer or is_the_users(code.co_filename)


def _title(path: str, kind: str) -> str:
    return f"the module {path} ({kind})" if path else f"the model ({kind})"


def _place_in(model: torch.nn.Module, stack: _Stack) -> Place:
    titles = {id(each): _title(path, type(each).__name__) for path, each in model.named_modules()}
    owners = [titles.get(id(frame.f_locals.get("self"))) for frame, _ in stack]
    first = next((index for index, owner in enumerate(owners) if owner), len(stack))
    lines = [(f.f_code.co_filename, line) for f, line in stack[first:] if _is_model_code(f)]
    lines = [each for each in lines if is_the_users(each[0])] or lines
    module = next(filter(None, reversed(owners)), titles[id(model)])
    return Place(module, *lines[-1]) if lines else Place(module)


def place_of_error(model: torch.nn.Module, error: BaseException) -> Place:
    """For an error in the model's forward."""
    stack = [each for cause in causes(error) for each in traceback.walk_tb(cause.__traceback__)]
    return _place_in(model, stack)


def place_of_forward(model: torch.nn.Module) -> Place:
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    title = _title("", type(model).__name__)
    return Place(title, code.co_filename, code.co_firstlineno) if code else Place(title)


def place_of_node(error: BaseException) -> Place:
    """For an error in a pass over a graph: where the node at hand came from."""
    nodes = [
        value
        for cause in causes(error)
        for frame, _ in traceback.walk_tb(cause.__traceback__)
        if isinstance(value := frame.f_locals.get("node"), torch.fx.Node)
    ]
    return place_of(nodes[-1]) if nodes else Place()


def place_of(node: torch.fx.Node) -> Place:
    meta = node.meta
    modules = [*meta.get("nn_module_stack", {}).values()]
    module = _title(modules[-1][0], str(modules[-1][1]).split(".")[-1]) if modules else "the model"
    lines = re.findall(r'File "(.+)", line (\d+)', meta.get("stack_trace") or "")
    lines = [each for each in lines if is_the_users(each[0])] or lines
    return Place(module, lines[-1][0], int(lines[-1][1])) if lines else Place(module)


@dataclass(frozen=True)
class FixedSize:
    """A dynamic size that became a constant, and where it did."""

    input: str
    axis: int
    size: int
    place: Place


class _SizeWatcher:
    """Finds the line that fixes a dynamic size.

    torch reports a dynamic size that became a constant only at the end, and not where.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._dynamic: dict[tuple[str, int], Any] = {}
        self._last: tuple[FrameType, int] | None = None
        self.fixed: list[FixedSize] = []

    def start(self, _: Any, args: Any, kwargs: Any) -> None:
        given = inspect.signature(self._model.forward).bind(*args, **kwargs).arguments
        for name, value in given.items():
            for path, leaf in tree_flatten_with_path(value)[0]:
                for axis, size in enumerate(leaf.shape if torch.is_tensor(leaf) else ()):
                    if isinstance(size, torch.SymInt):
                        self._dynamic[name + keystr(path), axis] = size

    def trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if not _is_model_code(frame):
            return None
        for key, size in list(self._dynamic.items()):
            if self._last and expression(size).is_number:
                stack = [*traceback.walk_stack(self._last[0].f_back)][::-1]
                place = _place_in(self._model, [*stack, self._last])
                self.fixed.append(FixedSize(*key, int(expression(self._dynamic.pop(key))), place))
        running = frame.f_back if event == "return" else frame
        self._last = running and (running, running.f_lineno)
        return self.trace


@contextmanager
def _tracing(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


def sizes_fixed_by(model: torch.nn.Module, export: Callable[[], object]) -> list[FixedSize]:
    """Repeats an export that has failed, line by line."""
    watcher = _SizeWatcher(model)
    hook = model.register_forward_pre_hook(watcher.start, prepend=True, with_kwargs=True)
    with hook, _tracing(watcher.trace), suppress(Exception):
        export()
    return watcher.fixed
