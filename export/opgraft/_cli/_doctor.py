import json
import logging
import subprocess
import sys

import typer

from .._errors import OpgraftError
from ._console import Json, progress, show

_TIMEOUT_SECONDS = 300


def _probe(name: str) -> dict[str, str]:
    """In a process of its own: runtimes can crash, and some cannot share a process."""
    logging.getLogger("opgraft").info("Trying %s", name)
    command = [sys.executable, "-m", "opgraft._cli._probes", name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return {
            "status": "broken",
            "detail": f"no answer in {_TIMEOUT_SECONDS} s; check the driver",
        }
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        detail = (
            f"it ended with code {done.returncode} ({last}); reinstall that runtime and opgraft"
        )
        return {"status": "broken", "detail": detail}
    outcome: dict[str, str] = json.loads(done.stdout.splitlines()[-1])
    return outcome


def doctor(as_json: Json = False) -> None:
    """Run an operator on each back end, and say how to fix those that do not work."""
    from .. import __version__
    from .._native import library
    from ._probes import PROBES

    try:
        build = {"version": __version__, "cpu": library().cpu, "cuda": library().cuda}
    except ValueError as error:
        raise OpgraftError(str(error)) from error
    with progress():
        backends = {name: _probe(name) for name in PROBES}
    lines = [
        f"opgraft {__version__}: CPU kernels use {build['cpu']}; "
        f"CUDA kernels: {build['cuda'] or 'none, as the build found no nvcc'}"
    ]
    lines += [f"{name:17} {row['status']:12} {row['detail']}" for name, row in backends.items()]
    show(build | {"backends": backends}, as_json, "\n".join(lines))
    statuses = {row["status"] for row in backends.values()}
    if "broken" in statuses or "available" not in statuses:
        raise typer.Exit(1)
