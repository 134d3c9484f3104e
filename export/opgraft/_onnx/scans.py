"""What a lidar detector's file records of the steps from a scan's file to its input."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from .._core.errors import InputError
from .recorded import recorded

# Metadata: a JSON object with the fields of `ScanRecipe`.
SCAN = "ai.opgraft.scan"
OVERFLOW = "overflow"  # the output that counts the rows for which there was no room

_MOST_COLUMNS, _MOST_COPIES = 4096, 100


@dataclass(frozen=True)
class ScanRecipe:
    """How a scan's file becomes `points`. Each column is named by its place in that file."""

    columns: int
    """In a row of the file."""
    used: tuple[int, ...]
    """The columns that the model takes, in order."""
    point_range: tuple[float, ...]
    """The low x, y and z that the model sees, and then the high ones."""
    tanh: tuple[int, ...] = ()
    """The columns of which the model takes the hyperbolic tangent."""
    zeroed: tuple[int, ...] = ()
    """Those that hold a point's age, which is 0 in a single sweep."""
    copies: int = 0
    """How many more times the sweep is added, in place of earlier ones."""
    near: float = 0.0
    """The copies leave out the points that are nearer than this along both x and y."""
    capacities: tuple[int, ...] = ()
    """The voxels that there is room for, and then the cells after each strided sparse layer."""

    def __post_init__(self) -> None:
        for name in ("used", "point_range", "tanh", "zeroed", "capacities"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        named, low, high = self.used + self.tanh + self.zeroed, *self.corners
        if any(type(each) is not int for each in (self.columns, self.copies, *named)):
            raise InputError("expected whole numbers for the columns and the copies")
        if self.used[:3] != (0, 1, 2) or not 0 <= min(named) <= max(named) < self.columns:
            raise InputError(f"expected x, y, z and others of {self.columns} columns, got {named}")
        if self.columns > _MOST_COLUMNS or not 0 <= self.copies <= _MOST_COPIES:
            raise InputError(f"expected at most {_MOST_COLUMNS} columns and {_MOST_COPIES} copies")
        if len(high) != 3 or not all(0 < b - a < math.inf for a, b in zip(low, high, strict=True)):
            raise InputError(f"expected three low bounds and three higher, got {self.point_range}")

    @property
    def corners(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.point_range[:3], self.point_range[3:]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))


def scan_recipe_in(metadata: Mapping[str, str]) -> ScanRecipe | None:
    return recorded(ScanRecipe, metadata, SCAN)
