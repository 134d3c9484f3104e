"""The state of the mmcv drop-in, which `opgraft doctor` and `opgraft mmcv` both report."""

import dataclasses
from typing import Any

from ..compat.mmcv._switch import state
from ..compat.mmcv._versions import Conflict, conflicts


def describe() -> dict[str, Any]:
    found = [dataclasses.asdict(conflict) for conflict in conflicts()]
    return dataclasses.asdict(state()) | {"conflicts": found}


def as_lines(row: dict[str, Any]) -> list[str]:
    lines = [f"{'mmcv':17} {row['status']:12} {row['detail']}"]
    return lines + [f"  {Conflict(**conflict)}" for conflict in row["conflicts"]]
