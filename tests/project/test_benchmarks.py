"""The GPU benchmarks run and check their results, at small sizes. No time is judged."""

import functools
import json
import sys

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import gpu as rows
from benchmarks import scaling, timing, workloads
from benchmarks.report import Row, Target, overview
from opgraft.testing import _backends as backends
from opgraft.testing import _gpu as gpu
from opgraft.testing import simulator

pytestmark = pytest.mark.more

SMALL = {
    "CLIPS": [(1, 4, 8, 9)],
    "MAPS": [(2, 8, 3, 4)],
    "CONVOLUTIONS": [(8, 3, 12, 12)],
    "PYRAMID": (8, 8),
    "QUERIES": (5,),
    "DEFORMED": [(1, 8, 5, 6)],
    "POOLED": (4, 64, 64, 5),
    "ALIGNED": (4, 40, 40, 5),
    "UPSAMPLED": (8, 5, 6),
    "RESIZED": ((20, 30), (8, 9)),
    "MASKS": (3, 4, 36, 48),
    "CANDIDATES": (200, 40),
    "BOXES": (50,),
    "ROTATED_BOXES": (30, 20),
}
SMALL_SCALING = {
    "tin_shift": (1, 4, 8, 9),
    "interlace": (1, 4, 8, 9),
    "norm": (2, 8, 3, 4),
    "masked_conv": (1, 8, 12, 12),
    "attention": (1, 4, 8, 8, 5),
    "deform_conv": (1, 8, 5, 6),
    "nms": (50,),
    "rotated_iou": (30, 20),
}


@pytest.fixture
def small(monkeypatch):
    """Gives whether each row asked for graphs, which the simulator's peers cannot be put in."""
    backends.need_torch_gpu()
    asked = []

    def on_gpu(rivals, tolerance, unchecked=(), graphs=True):
        asked.append(graphs)
        return timing.on_gpu(rivals, tolerance, unchecked, graphs and not simulator.ACTIVE, 2)

    for name, sizes in SMALL.items():
        monkeypatch.setattr(rows, name, sizes)
    for name, size in SMALL_SCALING.items():
        monkeypatch.setitem(scaling._SIZES, name, (scaling._SIZES[name][0], size, size, size))
    for module in (rows, scaling):
        monkeypatch.setattr(module, "on_gpu", on_gpu)
    monkeypatch.setattr(timing, "_CACHE_BYTES", 1024)
    monkeypatch.setattr(rows, "_compiled", lambda work: {})
    return asked


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in command.GROUPS if name.startswith("gpu")])
def test_a_group_runs(small, name):
    if name == "gpu/norm_training":
        gpu.need_real_gpu("cuDNN")
    if "rotated" in name:
        backends.need_package("shapely")
    made = [row.as_json(name) for row in command.GROUPS[name]()]
    assert len(made) == len(small) > 0
    assert all(len(row["rivals"]) > 1 for row in made)
    if name == "gpu/deform_conv":
        assert not any(small), "torchvision's kernel cannot be captured"


@pytest.mark.gpu
def test_a_kernel_that_escapes_the_graph_is_not_timed(small):
    work = workloads.tin_shift(1, 4, 8, 9).on_gpu(torch.float32)
    ours = functools.partial(work.ours, *work.arguments)
    assert list(timing.on_gpu({"ours": ours, "peer": ours}, 0, rounds=2)) == ["ours", "peer"]
    gpu.need_simulator()  # a real driver may refuse the capture instead

    def on_the_default_stream():
        with torch.cuda.stream(torch.cuda.default_stream()):
            return ours()

    with pytest.raises(AssertionError, match="a replay of peer is off"):
        timing.on_gpu({"ours": ours, "peer": on_the_default_stream}, 0, rounds=2)


def test_rows_are_kept_when_a_later_one_fails(monkeypatch, tmp_path):
    def saved():
        return json.loads((tmp_path / "rows.json").read_text())

    def failing():
        yield Row("first", {"ours": timing.Timing(1), "peer": timing.Timing(2)})
        raise ValueError(f"after {len(saved()['rows'])} saved row")

    def lacking():
        yield __import__("a_missing_peer")

    groups = {"failing": failing, "lacking": lacking, "unnamed": command.GROUPS["int8/yolo"]}
    monkeypatch.delenv("PICTURES", raising=False)
    monkeypatch.setattr(command, "GROUPS", groups)
    monkeypatch.setattr(sys, "argv", ["benchmarks", *groups, "--out", str(tmp_path)])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    with pytest.raises(SystemExit, match="These failed: failing"):
        command.main()
    assert "after 1 saved row" in saved()["failed"]["failing"]
    assert saved()["not_measured"] == ["lacking", "unnamed"]


def test_the_overview_has_a_column_for_each_instruction_set():
    def rows(seconds):
        timings = {"ours": timing.Timing(seconds), "peer": timing.Timing(6)}
        return [Row("a row", timings, [Target("peer", at_least=3)]).as_json("group")]

    header, line = overview({"avx512": rows(1), "avx2": rows(3)}).splitlines()
    assert header.split() == ["avx512", "avx2"]
    assert line.split()[:3] == ["6.00", "2.00", "MISSED"]
    assert line.endswith("a row: >= 3 x peer, in seconds")
