"""Checks, working precision and chunking for the functions written in plain PyTorch."""

from collections.abc import Iterator

from torch import Tensor

from ..._torch.arguments import wide

# The most elements that one temporary of a chunk should hold.
CHUNK_ELEMENTS = 1 << 20


def expect_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """A string in `shape` names an axis of any length."""
    if tensor.dim() != len(shape) or any(
        not isinstance(want, str) and want != got
        for want, got in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"expected {name} of shape [{wanted}], got {list(tensor.shape)}")


def widened(name: str, tensor: Tensor) -> Tensor:
    """Gives the values in at least float32, and outside autograd as a compiled function would."""
    if not tensor.is_floating_point():
        raise TypeError(f"expected {name} of a floating-point type, got {tensor.dtype}")
    return tensor.detach().to(wide(tensor.dtype))


def chunks(count: int, elements_each: int) -> Iterator[slice]:
    """Splits `count` rows so that a chunk's temporaries stay small."""
    step = max(1, CHUNK_ELEMENTS // max(1, elements_each))
    return (slice(start, start + step) for start in range(0, count, step))
