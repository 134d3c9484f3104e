import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("tritonclient", reason="tritonclient is not installed")

from benchmarks.serving.servers import OPGRAFT, opgraft_serve

from . import models
from .support import Client, until


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served files")
    return {name: models.write(folder, name) for name in models.GRAPHS}


@pytest.fixture(scope="package")
def server(files):
    """Every tiny model, with default limits. No request may stop it or leave a trace."""
    with opgraft_serve(*files.values(), "--threads=1") as started:
        yield started
        log = started.log()
    assert started.process.returncode == 0
    assert log.splitlines()[-1].startswith("Ready"), log


@pytest.fixture
def start(files):
    """Starts a server of the test's own. A word that names a tiny model stands for its file."""
    with contextlib.ExitStack() as stack:
        servers = []

        def start(*args, program=OPGRAFT):
            words = [files.get(arg, arg) for arg in args]
            servers.append(stack.enter_context(opgraft_serve(*words, program=program)))
            return servers[-1]

        yield start
        for each in servers:
            assert "Traceback" not in each.log(), each.log()


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def client(server, protocol):
    with Client(server, protocol) as opened:
        yield opened


class Gate:
    """Holds the runs of a server that was started with its `program`."""

    def __init__(self, folder):
        self._file = folder / "gate"
        self.program = [sys.executable, Path(__file__).with_name("gated.py"), self._file]

    def close(self, only=""):
        self._file.write_text(str(only))

    def wait_for_a_run(self):
        until(self._file.with_suffix(".reached").exists)

    def open(self):
        self._file.unlink(missing_ok=True)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(64) as threads:
        yield threads


@pytest.fixture
def gate(tmp_path, pool, start):
    """It asks for the threads and the servers so as to open before they are waited for."""
    yield (made := Gate(tmp_path))
    made.open()
