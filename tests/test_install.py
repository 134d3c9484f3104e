"""The wheel and a git URL, each installed outside the checkout and put to work."""

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from .support import native
from .support.environments import BUILD, install
from .support.models import clip


def do_the_job(folder):
    def opgraft(*args):
        command = [folder / "env" / "bin" / "opgraft", *args, "--json"]
        return json.loads(subprocess.check_output(command, cwd=folder))

    shutil.copy(native.ROOT / "tests" / "support" / "models.py", folder)
    np.save(folder / "x.npy", clip().numpy())
    report = opgraft("export", "models:Everything", "-o", "m.onnx", "--input", "x=x.npy")
    assert [check["kernels"] for check in report["checks"]] == ["none", "all"]
    assert opgraft("run", "m.onnx", "--input", "x=x.npy", "--kernels", "all")["outputs"]
    assert opgraft("build", "m.onnx", "-o", "m.engine")["size"] > 0
    return opgraft


def the_wheel_in(folder):
    (wheel,) = folder.glob("opgraft-*-py3-none-linux_*.whl")
    assert wheel.stat().st_size < 25e6
    with zipfile.ZipFile(wheel) as archive:
        assert not [
            name for name in archive.namelist() if re.search("_lib/simulated|_driver|^tests/", name)
        ]
    return wheel


@pytest.mark.slow
def test_the_release_wheel(tmp_path):
    nvcc = native.tool("nvcc") or pytest.skip("nvcc is not installed")
    environment = {key: value for key, value in os.environ.items() if key != "CUDAARCHS"}
    command = [*BUILD, "-o", tmp_path]  # by way of the sdist
    subprocess.run(command, check=True, env=environment | {"CUDACXX": nvcc})
    library = install(tmp_path, the_wheel_in(tmp_path)) / "_lib" / "libopgraft.so"
    for flag, expected in (("-lelf", {"75", "80", "90", "100", "120"}), ("-lptx", {"90"})):
        listing = subprocess.check_output([native.tool("cuobjdump"), flag, library], text=True)
        assert set(re.findall(r"sm_(\d+)", listing)) == expected
    usage = subprocess.check_output([native.tool("cuobjdump"), "-res-usage", library], text=True)
    stacks = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage)
    assert stacks
    assert [name for name, size in stacks if int(size)] == [], "these spill"
    do_the_job(tmp_path)


@pytest.mark.slow
def test_a_git_url_without_cuda(tmp_path):
    if not (native.ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    package = install(tmp_path, f"git+{native.ROOT.as_uri()}", CMAKE_ARGS="-DOPGRAFT_CUDA=OFF")
    assert {Path(file).name for file in package.glob("_lib/*")} == {
        "libopgraft.so",
        "libopgraft_ort.so",
    }
    nodes = do_the_job(tmp_path)("inspect", "m.onnx", "--device", "cuda")
    assert {node["reason"] for node in nodes["onnxruntime"]} == {"this build has no CUDA kernels"}
    assert all("reinstall it with nvcc" in node["reason"] for node in nodes["tensorrt"])
