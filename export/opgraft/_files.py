"""Outputs appear by atomic rename, so a failure leaves the earlier file whole."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ._errors import InputError, OpgraftError

PathLike = str | os.PathLike[str]

_STAGING_PREFIX = ".opgraft-"
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(OpgraftError, OSError):
    """There was no room for an output."""


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Names `target` if the disk fills. The system's error has no path, or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno not in _OUT_OF_SPACE or isinstance(error, WriteError):
            raise
        named = WriteError(f"cannot write {target}: {os.strerror(error.errno)}")
        named.errno = error.errno
        raise named from error


def _real(path: Path) -> Path:
    """Past every symbolic link and "..", even where the file or its folders do not exist yet."""
    return Path(os.path.realpath(path))


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A temporary folder beside `target`, or beside the file that it links to.

    Entering it early shows that `target` can be written.
    """
    real = _real(target)
    if real.is_dir():
        raise InputError(f"cannot write {target}: it is a folder")
    if os.path.lexists(real) and not real.is_file():
        raise InputError(f"cannot write {target}: it is not a regular file, or a link to one")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        real.parent.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=real.parent)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from error
    with writing(target), temporary as folder:
        yield Path(folder)


def _replace(staged: Path, target: Path) -> None:
    with staged.open("rb") as file:
        os.fsync(file.fileno())
    os.replace(staged, target)


def publish(staged: Path, target: Path) -> None:
    """Puts a file from a staging folder in place. A symbolic link is kept, and its target written.

    A model that is written through a link into another folder can be opened by two paths. So its
    weights, whose `target` is beside the link, appear beside the model's real file too.
    """
    real = _real(target)
    folders = (folder for folder in staged.parents if folder.name.startswith(_STAGING_PREFIX))
    home = next(folders, real).parent
    if home == real.parent:
        _replace(staged, real)
        return
    with staging(target) as folder:
        try:
            os.link(staged, folder / real.name)
        except OSError:  # another file system, or one without hard links
            shutil.copyfile(staged, folder / real.name)
        _replace(folder / real.name, real)
    if not (home / target.name).is_symlink():
        _replace(staged, home / target.name)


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


def external_files(model: Path, tensors: Iterable[Any]) -> set[Path]:
    """The files in which the ONNX file `model` keeps these tensors."""
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {model.parent / entry.value for entry in entries if entry.key == "location"}


def require_distinct(source: Path, target: Path) -> None:
    """By any spelling, and through symbolic and hard links. Neither file has to exist."""
    first, second = _real(source), _real(target)
    if first == second or (first.exists() and second.exists() and first.samefile(second)):
        raise InputError(f"the output would overwrite {source}; choose another path")
