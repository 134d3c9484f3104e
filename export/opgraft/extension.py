"""What an extension's `function.py` needs, to make its kernels PyTorch operators."""

from ._torch.arguments import as_reals, warn_of_atomics
from ._torch.binding import define
from ._torch.fx import fx_leaf

__all__ = ["as_reals", "define", "fx_leaf", "warn_of_atomics"]
