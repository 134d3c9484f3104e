"""The examples run, and the generated pages are current."""

import inspect
import os
import re
import runpy
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import skimage.data
from PIL import Image

from .support.config_commands import openmmlab_environment
from .support.native import ROOT


@pytest.mark.parametrize("page", ["api", "nodes"])
def test_a_generated_page_is_current(page):
    command = [sys.executable, ROOT / "docs" / f"generate_{page}.py"]
    generated = subprocess.check_output(command, text=True)
    assert (ROOT / "docs" / f"{page}.md").read_text() == generated, "run `make docs`"


def test_every_public_function_explains_its_arguments_and_result():
    api = SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "generate_api.py")))
    functions = {name: each for _, name, each in api.public_names() if inspect.isfunction(each)}
    assert {"to_onnx", "roi_align", "read_config"} <= set(functions)
    for name, function in functions.items():
        signature, sections = inspect.signature(function), api.sections(function)
        assert [each for each, _ in api.arguments(function)] == list(signature.parameters), name
        assert ("Returns" in sections) == (signature.return_annotation not in (None, "None")), name
        assert "Example" in sections, name


@pytest.mark.slow
def test_the_demo(tmp_path):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "video_demo.py", tmp_path], text=True
    )
    assert "untrained" in output
    assert len(output.splitlines()) <= 14, "with the detector's lines, it has to fit one screen"
    assert re.search(r"chelsea: .*cat", output)
    active = [int(share) for share in re.findall(r"(\d+)% active", output)]
    assert len(active) == 2
    assert all(5 <= share <= 50 for share in active)
    errors = [float(error) for error in re.findall(r"(?:logits|scores) (\d\.\de-\d+)", output)]
    assert len(errors) >= 4
    assert max(errors) < 1e-4
    assert (tmp_path / "video.engine").stat().st_size > 1e7


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--precision", "fp16"]])
def test_the_detection_example(options, tmp_path):
    command = [sys.executable, ROOT / "examples" / "detect.py", "--folder", tmp_path, *options]
    output = subprocess.check_output(command, text=True)
    assert "100 detections agree" in output
    found = re.findall(r"^  ([a-z ]+) [\d.]+ at \[(\d+), (\d+), \d+, (\d+)", output, re.MULTILINE)
    assert {"cup", "spoon"} <= {name for name, *_ in found}
    left, top, bottom = map(int, found[0][1:])
    edge = left, (top + bottom) // 2
    plain = skimage.data.coffee()[edge[::-1]]
    assert Image.open(tmp_path / "boxes.png").getpixel(edge) != tuple(plain)


@pytest.mark.slow
def test_the_mask_rcnn_example(tmp_path):
    command = [sys.executable, ROOT / "examples" / "train_mask_rcnn.py", tmp_path]
    output = subprocess.check_output(command, text=True, env=openmmlab_environment())
    found = re.findall(r"^(\w+): box mAP ([\d.]+), mask mAP ([\d.]+)", output, re.MULTILINE)
    scores = {name: (float(box), float(mask)) for name, box, mask in found}
    assert scores["PyTorch"][0] > 0.5
    assert scores["fp32"] == pytest.approx(scores["PyTorch"], abs=0.002)
    assert scores["fp16"] == pytest.approx(scores["PyTorch"], abs=0.01)
    assert Image.open(tmp_path / "drawn.png").size == (128, 96)


@pytest.mark.slow
def test_the_training_example(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launcher, *place, ROOT / "examples" / "train_distributed.py", tmp_path / "m.onnx"]
    output = subprocess.check_output(
        command, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    ours, plain = (
        list(map(float, re.findall(rf"{word} ([\d.]+)", output))) for word in ("loss", "PyTorch")
    )
    assert ours[-1] < 0.1 * ours[0]
    assert ours == pytest.approx(plain, abs=1e-4)
    assert all(
        node in output for node in ("OpgraftBatchNorm", "OpgraftTinShift", "OpgraftMaskedConv2d")
    )
    right, error = re.search(r"gets (\d+) of 32 right, (\S+) from", output).groups()
    assert int(right) >= 30
    assert float(error) < 1e-5
