"""Runs a function on several real processes, which meet on loopback."""

import datetime
import importlib
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from .native import ROOT

TIMEOUT_SECONDS = 60


def run_ranks(function, size, folder, backend="gloo"):
    """Gives what function(rank, size, device) returned on each rank, or None if it never did."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [
        sys.executable,
        "-m",
        __name__,
        function.__module__,
        function.__name__,
        backend,
        folder,
        str(size),
    ]
    processes = [
        subprocess.Popen([*command, str(rank)], cwd=ROOT, env=environment) for rank in range(size)
    ]
    try:
        for process in processes:
            process.wait(4 * TIMEOUT_SECONDS)
    finally:
        for process in processes:
            process.kill()
    files = [folder / f"{rank}.pt" for rank in range(size)]
    return [torch.load(file, map_location="cpu") if file.exists() else None for file in files]


def main(module, name, backend, folder, size, rank):
    rank, size, device = int(rank), int(size), "cpu"
    function = getattr(importlib.import_module(module), name)
    if backend == "nccl":
        torch.cuda.set_device(rank)
        torch.backends.cudnn.allow_tf32, device = False, "cuda"
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(backend, Path(folder, "store").as_uri(), timeout, size, rank)
    torch.save(function(rank, size, device), Path(folder, f"{rank}.pt"))
    os._exit(0)  # a peer may be gone, so there is no orderly shutdown


if __name__ == "__main__":
    main(*sys.argv[1:])
