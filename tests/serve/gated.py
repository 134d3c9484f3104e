"""The real command, whose runs wait while the file named first exists.

This holds the server in a state for as long as a test needs, on a machine of any speed.
"""

import sys
import time
from pathlib import Path

from opgraft._cli import main
from opgraft.runtime import Runner

gate, run = Path(sys.argv.pop(1)), Runner.run


def gated(*args, **kwargs):
    while gate.exists():
        gate.with_suffix(".reached").touch()
        time.sleep(0.01)
    return run(*args, **kwargs)


Runner.run = gated
main()
