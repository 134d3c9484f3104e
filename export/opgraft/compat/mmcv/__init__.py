"""Runs unmodified mmcv-lite's `mmcv.ops` on our kernels."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import BuiltinImporter, ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ..._errors import OpgraftError, UnavailableError, require_module, summary
from ..._native import library

__all__ = ["install"]

_NAME = "mmcv._ext"


class _Extension(ModuleType):
    """mmcv checks at import that every function exists, so the others raise only when called."""

    # Training scripts log these two as they start.
    def get_compiler_version(self) -> str:
        return "opgraft"

    def get_compiling_cuda_version(self) -> str:
        return library().cuda or "not available"

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(
                f"opgraft does not supply {_NAME}.{name}; it needs a compiled mmcv"
            )

        return missing


def install() -> None:
    """Gives mmcv our operators, in this process and its forks.

    Call it before anything imports `mmcv.ops`. It may be called again. `opgraft mmcv on` does the
    same for every process.

    Example:
        >>> opgraft.compat.mmcv.install()
        >>> from mmcv.ops import nms
        >>> kept, indices = nms(torch.tensor([[0.0, 0, 9, 9]] * 2), torch.tensor([0.5, 0.9]), 0.5)
        >>> indices
        tensor([1])
    """
    if isinstance(sys.modules.get(_NAME), _Extension):
        return
    if _NAME in sys.modules:
        raise OpgraftError(
            f"a compiled {_NAME} is already loaded; call install() before importing mmcv.ops"
        )
    require_module("torch", "export")
    try:
        package: Any = import_module("mmcv")
    except ImportError as error:
        raise UnavailableError(
            f"cannot import mmcv ({summary(error)}); install mmcv-lite"
        ) from error
    extension = _Extension(_NAME)
    extension.__spec__ = ModuleSpec(_NAME, BuiltinImporter)  # type: ignore[arg-type]  # mmengine asks for a loader
    for function in import_module("._functions", __name__).supplied():
        setattr(extension, function.__name__, function)
    sys.modules[_NAME] = package._ext = extension
