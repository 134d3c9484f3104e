"""Runs every row that this machine can. Each result is checked before it is timed."""

import argparse
import dataclasses
import json
import logging
import os
import warnings
from pathlib import Path

import torch

from opgraft._native import library

from . import cpu, gpu, models


def main() -> None:
    groups = {f"cpu/{group.__name__}": group for group in cpu.GROUPS}
    groups |= {f"gpu/{group.__name__}": group for group in gpu.GROUPS}
    groups |= {f"models/{name}": group for name, group in models.GROUPS.items()}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"parts of these names: {', '.join(groups)}")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()
    chosen = [name for name in groups if any(part in name for part in options.only or [""])]
    if not chosen:
        parser.error(f"no benchmark matches {' '.join(options.only)}")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(f"CPU kernels: {library().cpu}. GPU: {device or 'none, so GPU rows are not measured'}.")
    rows = []
    for name in chosen:
        torch.manual_seed(0)
        for row in groups[name]() if device or not name.startswith("gpu") else ():
            print(row, flush=True)
            rows.append(dataclasses.asdict(row))
    if options.json:
        options.json.write_text(json.dumps({"cpu": library().cpu, "gpu": device, "rows": rows}))


main()
