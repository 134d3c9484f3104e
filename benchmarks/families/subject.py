from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Subject:
    """Each library's module has `FAMILIES`: by name, a function that makes one of these."""

    wrap: Callable[[], torch.nn.Module]
    """Gives the module to export. It raises if opgraft refuses the model."""
    args: tuple[Tensor, ...]
    loss: Callable[[], Tensor] | None
    """The library's own training loss on a made-up batch. It is called last."""
    dynamic_shapes: Any = None
    profile: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)
    """The smallest, usual and largest shape of each dynamic input, for an engine."""
