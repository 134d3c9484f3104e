"""What a file records of its classes, and of how a picture becomes its input."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal

# Metadata: a JSON list with the name of each label.
CLASS_NAMES = "ai.opgraft.class_names"
# Metadata: a JSON object with the fields of `Preparation`.
PREPARATION = "ai.opgraft.preparation"


@dataclass(frozen=True)
class Preparation:
    """A picture is resized and padded, and then each value becomes (value * scale - mean) / std."""

    channels: Literal["rgb", "bgr"] = "rgb"
    """The order of the model's channels."""
    fit: Literal["pad", "stretch"] = "pad"
    """With "pad", a picture keeps its proportions and lies at the top left."""
    pad_value: tuple[float, float, float] = (0, 0, 0)
    """From 0 to 255. This, the mean and the std are in the order of `channels`."""
    scale: float = 1.0
    """What each value from 0 to 255 is first multiplied by."""
    mean: tuple[float, float, float] = (0, 0, 0)
    """What is then subtracted."""
    std: tuple[float, float, float] = (1, 1, 1)
    """What it is then divided by."""

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))
