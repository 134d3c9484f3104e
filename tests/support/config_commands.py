"""Runs `opgraft` commands in one process beside the OpenMMLab libraries, which import slowly."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIBRARIES = ROOT / ".venv" / "openmmlab"


def openmmlab_environment():
    if not LIBRARIES.is_dir():
        pytest.skip("the OpenMMLab libraries are absent; run `make .venv/openmmlab`")
    return os.environ | {"PYTHONPATH": str(LIBRARIES)}


@contextlib.contextmanager
def commands():
    """Gives a function that runs one, and gives its stdout and stderr."""
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=ROOT,
        env=openmmlab_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def run(*words, code=0):
            print(json.dumps(list(map(str, words))), file=process.stdin, flush=True)
            status, out, err = json.loads(process.stdout.readline())
            assert status == code, err
            return out, err

        yield run


def _serve():
    from opgraft._cli import main

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        sys.argv[1:], out, err = json.loads(line), io.StringIO(), io.StringIO()
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        print(json.dumps([ended.value.code, out.getvalue(), err.getvalue()]), file=replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
