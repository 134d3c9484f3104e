"""Data that the project cannot hold, which environment variables name."""

import os
from pathlib import Path


class NotGiven(Exception):
    """A group needs data that nobody has named, and so is skipped."""


def given(variable: str, what: str) -> Path:
    if not (path := os.environ.get(variable)):
        raise NotGiven(f"{variable} does not name {what}")
    return Path(path)
