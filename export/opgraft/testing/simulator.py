"""A simulated GPU, which interprets the PTX in each package's libraries and reports its faults.

It has to be loaded before anything else in a process, so a process is started with `environment()`.
"""

import contextlib
import ctypes
import functools
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import _simulator_build

__all__ = ["ACTIVE", "Launch", "Record", "environment", "live_bytes", "take_faults", "watching"]

_VARIABLE = "OPGRAFT_SIMULATOR"  # the folder of the stand-ins, for site/sitecustomize.py
ACTIVE = _VARIABLE in os.environ
"""Whether this process runs on the simulator."""


def environment() -> dict[str, str]:
    """The variables with which Python, and no other program, sees the simulator in place of CUDA.

    The first call on a machine compiles the simulator, which takes about a minute.
    """
    paths = [str(_simulator_build.SOURCES / "site"), os.environ.get("PYTHONPATH", "")]
    return os.environ | {
        _VARIABLE: str(_simulator_build.stand_ins()),
        "OPGRAFT_SIMULATED_LIBRARIES": str(_simulator_build.simulated_libraries()),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


class _Settings(ctypes.Structure):
    """The simulator's settings, as host/machine.h has them."""

    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in ("architecture", "multiprocessors", "driver_version", "backwards", "dry_run")
    )


class Launch(NamedTuple):
    """One launch of a kernel."""

    kernel: str
    blocks: int
    on_default_stream: bool


@dataclass
class Record:
    """What the simulator did while `watching` was in force."""

    calls: Counter[str] = field(default_factory=Counter)
    launches: list[Launch] = field(default_factory=list)
    instructions: Counter[str] = field(default_factory=Counter)  # by opcode, for each warp
    in_busiest_blocks: int = 0  # the instructions of each launch's busiest block, added up
    accessed_bytes: int = 0  # of device memory, each time that a thread reads or writes them


_faults: list[str] = []


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(Path(os.environ[_VARIABLE], "libcudart.so")))
    loaded.simulator_settings.restype = ctypes.POINTER(_Settings)
    loaded.simulator_live_bytes.restype = ctypes.c_size_t
    loaded.simulator_accessed_bytes.restype = ctypes.c_size_t
    loaded.simulator_take_record.restype = ctypes.c_char_p
    return loaded


def _take_record() -> Record:
    faults, calls, launches, instructions, busiest = json.loads(library().simulator_take_record())
    _faults.extend(faults)
    launches = [Launch(*each) for each in launches]
    return Record(Counter(dict(calls)), launches, Counter(dict(instructions)), busiest)


@contextlib.contextmanager
def watching(**changes: int) -> Iterator[Record]:
    """Changes settings for a while. Gives a record of that while, which is filled at its end."""
    settings, record = library().simulator_settings().contents, Record()
    before = {name: getattr(settings, name) for name in changes}
    for name, value in changes.items():
        setattr(settings, name, value)
    _take_record()
    accessed = library().simulator_accessed_bytes()
    try:
        yield record
    finally:
        vars(record).update(vars(_take_record()))
        record.accessed_bytes = library().simulator_accessed_bytes() - accessed
        for name, value in before.items():
            setattr(settings, name, value)


def take_faults() -> list[str]:
    """All that were reported since the last call."""
    _take_record()
    taken = _faults.copy()
    _faults.clear()
    return taken


def live_bytes() -> int:
    """How much device memory is allocated."""
    return int(library().simulator_live_bytes())
