"""Builds the targets of tests/CMakeLists.txt."""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from filelock import FileLock

from opgraft.testing import simulator

ROOT = Path(__file__).parents[2]
BUILD = ROOT / os.environ.get("OPGRAFT_BUILD", "build/dev")  # CMake's, for the build under test
CUDA_TOOLS = Path(sysconfig.get_path("platlib"), "nvidia", "cu13", "bin")
ONNXRUNTIME_GPU = Path(sys.prefix, "onnxruntime-gpu")
NO_HEADERS = "TensorRT's headers were not found; set TENSORRT_ROOT"
NO_HEADERS_10 = "no tensorrt-10/ headers on the include path"


def tool(name):
    """From this Python's environment, or else from PATH."""
    return shutil.which(
        name,
        path=os.pathsep.join(
            [str(Path(sys.executable).parent), str(CUDA_TOOLS), os.environ["PATH"]]
        ),
    )


def _cmake(*arguments):
    with FileLock(BUILD / "tests.lock"):  # pytest's workers share the folder
        done = subprocess.run(
            [tool("cmake"), "--build", BUILD, "--parallel", str(os.cpu_count()), *arguments],
            capture_output=True,
            text=True,
        )
    if done.returncode:
        log = done.stdout[-4000:] + done.stderr[-4000:]
        raise AssertionError(f"the native tests do not build; has `make setup` run?\n{log}")
    return done.stdout


@functools.cache
def _targets():
    return set(re.findall(r"[\w/]+", _cmake("--target", "help")))


@functools.cache
def build(target):
    _cmake("--target", target)


def built(target, why_missing=NO_HEADERS, file=None):
    """The path of a target's file. CMake leaves out a target whose headers it did not find."""
    if target not in _targets():
        pytest.skip(why_missing)
    build(target)
    return str(BUILD / "tests" / (file or f"lib{target}.so"))


def simulated_environment():
    """The two builds of ONNX Runtime cannot be installed together, so the GPU's is kept apart."""
    environment = simulator.environment()
    site, *rest = environment["PYTHONPATH"].split(os.pathsep)
    return environment | {"PYTHONPATH": os.pathsep.join([site, str(ONNXRUNTIME_GPU), *rest])}
