"""Builds the targets of tests/CMakeLists.txt, and talks to worker processes that load them."""

import functools
import os
import pickle
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from .. import simulator

ROOT = Path(__file__).parents[2]
BUILD = ROOT / os.environ.get("OPGRAFT_BUILD", "build/dev")  # CMake's, for the build under test
CUDA_TOOLS = Path(sysconfig.get_path("platlib"), "nvidia", "cu13", "bin")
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
    """In which Python processes, and no others, see the simulator in place of CUDA."""
    build("simulator")
    # The two builds of ONNX Runtime cannot be installed together, so the GPU's is kept apart.
    folders = [ROOT / "tests" / "simulator" / "site", Path(sys.prefix, "onnxruntime-gpu")]
    paths = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        simulator.VARIABLE: str(BUILD / "tests" / "simulator"),
        "PYTHONPATH": os.pathsep.join(paths),
    }


def sanitized():
    """The environment in which Python can load a library built with AddressSanitizer."""
    compiler = os.environ.get("CXX", "c++")
    libraries = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=32",
    }


class WorkerDied(AssertionError):
    """Its message is what the worker printed, such as a sanitizer's report."""


class Worker:
    """Calls functions of worker.py in another process, which is started again after a crash."""

    def __init__(self, library, environment):
        self._command = [sys.executable, "-m", "tests.support.worker", library]
        self._environment = os.environ | environment
        self._process = None

    def __call__(self, function, *args):
        if self._process is None:
            self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
            self._process = subprocess.Popen(
                self._command,
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
            )
        self._log.truncate(0)
        try:
            pickle.dump((function, args), self._process.stdin)
            self._process.stdin.flush()
            result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            self._process.wait()
            report = self.log()
            self.close()
            raise WorkerDied(report[:6000]) from None
        if isinstance(result, Exception):
            raise type(result)(f"{result} {self.log()}".strip())
        return result

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def close(self):
        if self._process:
            self._process.communicate()
            self._log.close()
        self._process = None
