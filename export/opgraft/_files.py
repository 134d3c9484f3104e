"""Outputs appear by atomic rename, so a failure leaves the earlier file whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ._errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A temporary folder beside `target`. Entering it early shows that `target` can be written."""
    if target.is_dir():
        raise InputError(f"cannot write {target}: it is a folder")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix=".opgraft-", dir=target.parent)
    except OSError as error:
        raise InputError(f"cannot write to {target.parent}: {error.strerror}") from error
    with temporary as folder:
        yield Path(folder)


def publish(staged: Path, target: Path) -> None:
    with staged.open("rb") as file:
        os.fsync(file.fileno())
    os.replace(staged, target)


def write_atomically(target: Path, content: bytes | memoryview) -> None:
    with staging(target) as folder:
        (folder / target.name).write_bytes(content)
        publish(folder / target.name, target)


def require_file(path: PathLike) -> Path:
    found = Path(path)
    if not found.is_file():
        raise InputError(
            f"{found} is {'a folder' if found.is_dir() else 'missing'}; expected a file"
        )
    return found


def require_distinct(source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        raise InputError(f"the output would overwrite {source}; choose another path")
