"""Keeps a function whole under `torch.fx.symbolic_trace`, as torch's own functions are kept."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.fx import Proxy

Function = TypeVar("Function", bound=Callable[..., Any])


def fx_leaf(function: Function) -> Function:
    """A decorator that keeps a function whole under `torch.fx.symbolic_trace`.

    `torch.fx.wrap` does that only for calls made by the name in the function's own module.

    Args:
        function: The function.

    Returns:
        A function whose call becomes one node, however it was imported.

    Example:
        >>> @extension.fx_leaf
        ... def double(x):
        ...     return x + x
        >>> [node.name for node in torch.fx.symbolic_trace(lambda x: double(x)).graph.nodes]
        ['x', 'double', 'output']
    """

    def leaf(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, list) and value:
                value = value[0]
            if isinstance(value, Proxy):
                return value.tracer.create_proxy("call_function", leaf, args, kwargs)
        return function(*args, **kwargs)

    # torch.compile limits the recompilations of each code object, so no two functions share one.
    leaf.__code__ = leaf.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.update_wrapper(leaf, function))
