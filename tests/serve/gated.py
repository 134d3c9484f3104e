"""The real command, whose runs wait while the file named first exists.

If the file holds a process's id, only that process waits.

This holds the server in a state for as long as a test needs, on a machine of any speed.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

from opgraft._cli import main
from opgraft.runtime import Runner

gate, run = Path(sys.argv.pop(1)), Runner.run


def closed():
    with contextlib.suppress(FileNotFoundError):
        return gate.read_text() in ("", str(os.getpid()))


def gated(*args, **kwargs):
    while closed():
        gate.with_suffix(".reached").touch()
        time.sleep(0.01)
    return run(*args, **kwargs)


Runner.run = gated
main()
