"""Builds tests/CMakeLists.txt, and talks to worker processes that load what it built."""

import functools
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "tests"
CUDA_TOOLS = Path(sysconfig.get_path("platlib"), "nvidia", "cu13", "bin")
NO_HEADERS = "TensorRT's headers were not found; set TENSORRT_ROOT"


def tool(name):
    """From this Python's environment, or else from PATH."""
    return shutil.which(
        name,
        path=os.pathsep.join(
            [str(Path(sys.executable).parent), str(CUDA_TOOLS), os.environ["PATH"]]
        ),
    )


@functools.cache
def _build():
    cmake = tool("cmake")
    for command in (
        [cmake, "-S", ROOT / "tests", "-B", BUILD, f"-DPython_EXECUTABLE={sys.executable}"],
        [cmake, "--build", BUILD, "--parallel", str(os.cpu_count())],
    ):
        with FileLock(BUILD.with_suffix(".lock")):  # pytest's workers share the folder
            done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            return done.stdout[-4000:] + done.stderr[-4000:]
    return ""


def built(name, why_missing):
    if failure := _build():
        pytest.fail(f"the native tests do not build:\n{failure}", pytrace=False)
    if not (path := BUILD / f"lib{name}.so").exists():
        pytest.skip(why_missing)
    return str(path)


def emulated():
    return built("emulated", "the emulator needs an x86-64 processor")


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
        self._command = [sys.executable, Path(__file__).with_name("worker.py"), library]
        self._environment = os.environ | environment
        self._process = None

    def __call__(self, function, *args, **kwargs):
        if self._process is None:
            self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
            )
        self._log.truncate(0)
        try:
            pickle.dump((function, args, kwargs), self._process.stdin)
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
