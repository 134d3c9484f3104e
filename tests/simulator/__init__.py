"""The simulated GPU, as tests see it. `python -m tests.on_gpu` starts pytest on it."""

import contextlib
import ctypes
import functools
import json
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

VARIABLE = "OPGRAFT_SIMULATOR"  # the folder of the stand-ins, for site/sitecustomize.py
ACTIVE = VARIABLE in os.environ


class Settings(ctypes.Structure):
    """As in host/machine.h."""

    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in ("architecture", "multiprocessors", "driver_version", "backwards", "dry_run")
    )


class Launch(NamedTuple):
    kernel: str
    blocks: int
    on_default_stream: bool


@dataclass
class Record:
    calls: Counter = field(default_factory=Counter)
    launches: list = field(default_factory=list)
    instructions: Counter = field(default_factory=Counter)  # by opcode, for each warp


_faults = []


@functools.cache
def library():
    loaded = ctypes.CDLL(str(Path(os.environ[VARIABLE], "libcudart.so")))
    loaded.simulator_settings.restype = ctypes.POINTER(Settings)
    loaded.simulator_live_bytes.restype = ctypes.c_size_t
    loaded.simulator_take_record.restype = ctypes.c_char_p
    return loaded


def _take_record():
    faults, calls, launches, instructions = json.loads(library().simulator_take_record())
    _faults.extend(faults)
    launches = [Launch(*each) for each in launches]
    return Record(Counter(dict(calls)), launches, Counter(dict(instructions)))


@contextlib.contextmanager
def watching(**changes):
    """Changes settings for a while. Gives a record of that while, which is filled at its end."""
    settings, record = library().simulator_settings().contents, Record()
    before = {name: getattr(settings, name) for name in changes}
    for name, value in changes.items():
        setattr(settings, name, value)
    _take_record()
    try:
        yield record
    finally:
        vars(record).update(vars(_take_record()))
        for name, value in before.items():
            setattr(settings, name, value)


def take_faults():
    """All that were reported since the last call. A test fails if it leaves any."""
    _take_record()
    taken = _faults.copy()
    _faults.clear()
    return taken


def live_bytes():
    return library().simulator_live_bytes()
