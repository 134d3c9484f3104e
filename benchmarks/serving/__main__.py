"""Runs the load test, and compares the server with Triton. All traffic stays on loopback."""

import argparse
import gc
import logging
import os
import sys
import tempfile
from pathlib import Path

from . import load, rivals
from .servers import why_no_triton

_WORKLOADS = {"small": rivals.small, "demo": rivals.demo}
_PARTS = ["load", *_WORKLOADS]
_REQUESTS = 100_000


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--only", choices=_PARTS, action="append", help="by default, all")
    parts = parser.parse_args().only or _PARTS
    if set(parts) & set(_WORKLOADS) and why_no_triton():
        sys.exit(f"There is no tritonserver to compare with: {why_no_triton()}")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        for workers in (1, 2) if "load" in parts else ():
            print(outcome := load.run(Path(folder), _REQUESTS, workers), flush=True)
            if not outcome.passed:
                sys.exit(1)
        for part in (part for part in parts if part in _WORKLOADS):
            work = _WORKLOADS[part](Path(folder))
            gc.freeze()  # or the clients would pause to walk all of torch
            for text in rivals.compare(work, Path(folder)):
                print(text, flush=True)


if __name__ == "__main__":
    main()
