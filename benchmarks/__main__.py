"""Runs every row that this machine can. Each result is checked before it is timed."""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch

from opgraft._core.files import write_atomically
from opgraft._core.native import library
from opgraft.testing import simulator

from . import (
    cpu,
    detectors,
    export,
    frames,
    gpu,
    int8,
    lidar,
    masks,
    models,
    pictures,
    report,
    scaling,
    yolo,
)
from .given import NotGiven

GROUPS = {f"cpu/{group.__name__}": group for group in cpu.GROUPS}
GROUPS |= {f"gpu/{group.__name__}": group for group in gpu.GROUPS}
GROUPS |= {"cpu/resize": pictures.resize_on_cpu, "gpu/resize": pictures.resize_on_gpu}
GROUPS |= {"cpu/masks": masks.masks_on_cpu, "gpu/masks": masks.masks_on_gpu}
GROUPS |= {"cpu/portable_nms": frames.portable_nms, "cpu/lidar": lidar.lidar_on_cpu}
GROUPS |= {"cpu/yolo": yolo.outside_the_network}
GROUPS |= int8.GROUPS | {"export/time": export.export_time}
GROUPS |= scaling.GROUPS | {f"models/{name}": group for name, group in models.GROUPS.items()}
GROUPS |= {f"detectors/{name}": group for name, group in detectors.GROUPS.items()}
COUNTS = "cuda/counts"
# The groups whose time is mostly that of our CPU kernels.
_KERNELS = [*cpu.KERNELS, pictures.resize_on_cpu, masks.masks_on_cpu, lidar.lidar_on_cpu]


def _counts() -> list[dict[str, Any]]:
    """In another process, which runs on the simulator."""
    if not library().cuda:
        return []
    print("CUDA kernels in fp16 for sm_90: counts, and not times", flush=True)
    command = [sys.executable, "-m", f"{__package__}.counts"]
    return list(json.loads(subprocess.check_output(command, env=simulator.environment())))


def _with_avx2(chosen: list[str]) -> list[dict[str, Any]]:
    """In another process, as the library picks its instruction set once. Peers keep AVX-512."""
    names = [name for name in chosen if GROUPS.get(name) in _KERNELS]
    if library().cpu != "avx512" or not names:
        return []
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __package__, *names, "--exact", "--out", folder]
        subprocess.run(command, check=True, env=os.environ | {"OPGRAFT_CPU": "avx2"})
        rows: list[dict[str, Any]] = json.loads(Path(folder, "rows.json").read_text())["rows"]
    return rows


def main() -> None:
    names = [*GROUPS, COUNTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"parts of these names: {', '.join(names)}")
    parser.add_argument("--exact", action="store_true", help="take whole names only")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/bench"),
        help="the folder for rows.json and chart.svg",
    )
    options = parser.parse_args()
    chosen = [
        name
        for name in names
        if any(part == name if options.exact else part in name for part in options.only or [""])
    ]
    if not chosen:
        parser.error(f"no benchmark matches {' '.join(options.only)}")
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(cpu.THREADS)
    torch.backends.cudnn.benchmark = True

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    title = f"CPU kernels: {library().cpu}, {cpu.THREADS} threads. "
    title += f"GPU: {device or 'none, so not measured'}."
    print(f"\n{title}\n{report.HEADER}")
    rows: list[dict[str, Any]] = []
    skipped = [name for name in chosen if name.startswith("gpu") and not device]
    failed: dict[str, str] = {}
    results = {"cpu": library().cpu, "gpu": device, "rows": rows}
    results |= {"not_measured": skipped, "failed": failed}

    def save() -> None:
        """After every row, so that a run that is cut short keeps what it measured."""
        write_atomically(options.out / "rows.json", json.dumps(results, indent=1).encode())

    for name in (name for name in chosen if name in GROUPS and name not in skipped):
        torch.manual_seed(0)
        try:
            for row in GROUPS[name]():
                rows.append(row.as_json(name))
                print(report.table(rows[-1]), flush=True)
                save()
        except ModuleNotFoundError as error:
            skipped.append(name)
            print(f"{name} is skipped, as {error.name} is not installed", flush=True)
        except NotGiven as error:
            skipped.append(name)
            print(f"{name} is skipped, as {error}", flush=True)
        except Exception:
            failed[name] = traceback.format_exc()
            print(f"{name} FAILED\n{failed[name]}", flush=True)
        save()
    results["rows_with_avx2"] = with_avx2 = _with_avx2(chosen)
    results["counts"] = _counts() if COUNTS in chosen else []
    save()
    print(report.overview({library().cpu: rows} | ({"avx2": with_avx2} if with_avx2 else {})))
    report.chart(rows, title, options.out / "chart.svg")
    verdicts = [target["met"] for row in rows for target in row["targets"]]
    print(f"With {library().cpu}, {sum(verdicts)} of {len(verdicts)} targets are met.")
    print(f"Wrote rows.json and chart.svg in {options.out}")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
