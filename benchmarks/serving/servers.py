"""Starts `opgraft serve` and the real tritonserver, on loopback. The tests use these too."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import IO, Any

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
OPGRAFT = (sys.executable, "-m", "opgraft")
TRITON_PACKAGES = Path(sys.prefix, "tritonserver")  # nvidia-pytriton, and the numpy that it needs
TRITON_HOME = TRITON_PACKAGES / "pytriton" / "tritonserver"
PATIENCE = 120  # seconds


@dataclass
class Server:
    process: "subprocess.Popen[str]"
    http_port: int
    grpc_port: int
    log_file: IO[str]

    @property
    def http(self) -> str:
        return f"{HOST}:{self.http_port}"

    @property
    def grpc(self) -> str:
        return f"{HOST}:{self.grpc_port}"

    def log(self) -> str:
        return Path(self.log_file.name).read_text(errors="replace")

    def ask(
        self, path: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        connection = HTTPConnection(HOST, self.http_port, timeout=PATIENCE)
        try:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def metric(self, name: str, **labels: str) -> float:
        """The sum over every series of ours that has these labels."""
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def workers(self) -> list[int]:
        """The ids of the processes that it has started, oldest first."""
        pid = self.process.pid
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def memory(self, field: str = "VmRSS") -> int:
        """With that of its workers."""
        files = [Path(f"/proc/{pid}/status") for pid in (self.process.pid, *self.workers())]
        return 1024 * sum(int(re.findall(rf"{field}:\s*(\d+)", f.read_text())[0]) for f in files)


@contextmanager
def _running(command: Sequence[Any], **options: Any) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("a") as log:
        words, options = list(map(str, command)), {"stdout": log, **options}
        with subprocess.Popen(
            words, stderr=log, text=True, start_new_session=True, **options
        ) as process:
            try:
                yield Server(process, 0, 0, log)
            finally:
                if process.poll() is None:
                    process.terminate()
                    try:
                        process.wait(PATIENCE)
                    except subprocess.TimeoutExpired:
                        os.killpg(process.pid, signal.SIGKILL)
                        raise


@contextmanager
def opgraft_serve(*args: Any, program: Sequence[str] = OPGRAFT) -> Iterator[Server]:
    command = [*program, "serve", "--http-port=0", "--grpc-port=0", *args]
    with _running(command, stdout=subprocess.PIPE) as server:
        for line in server.process.stdout or ():
            print(line, end="", file=server.log_file, flush=True)
            if line.startswith("Ready"):
                server.http_port, server.grpc_port = map(int, re.findall(r":(\d+),", line))
                break
        else:
            raise RuntimeError(f"opgraft serve did not start:\n{server.log()}")
        yield server


def opgraft_triton(*args: Any) -> Any:
    """Gives the command's report."""
    return json.loads(subprocess.check_output([*OPGRAFT, "triton", "--json", *map(str, args)]))


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def why_no_triton() -> str:
    if TRITON_HOME.is_dir():
        return ""
    return "`make .venv/tritonserver` installs nvidia-pytriton, for Python 3.12 or earlier"


def _python_backend(folder: Path) -> None:
    """The wheel keeps one stub for each Python apart from the backend."""
    version = sysconfig.get_python_version()
    shutil.copytree(TRITON_HOME / "backends" / "python", folder / "python")
    stub = TRITON_HOME / "python_backend_stubs" / version / "triton_python_backend_stub"
    shutil.copy(stub, folder / "python")


def _environment(folder: Path) -> dict[str, str]:
    """The stub ignores PYTHONPATH and takes the Python on PATH: ours, with numpy 1 in front."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    ours = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (packages / "packages.pth").write_text(f"{TRITON_PACKAGES}\n{ours}\n")
    programs = [TRITON_HOME / "bin", folder / "bin", os.environ["PATH"]]
    libraries = [TRITON_PACKAGES / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    return os.environ | {
        "PATH": os.pathsep.join(map(str, programs)),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
    }


@contextmanager
def tritonserver(command: str, *flags: str) -> Iterator[Server]:
    """Runs the shell command that `opgraft triton` printed, until Triton listens."""
    http, grpc = free_ports(2)
    with tempfile.TemporaryDirectory() as folder:
        _python_backend(Path(folder))
        environment = _environment(Path(folder, "venv"))
        ours = [f"--backend-directory={folder}", f"--http-port={http}", f"--grpc-port={grpc}"]
        words = shlex.join([*ours, "--allow-metrics=false", *flags])
        # bash replaces itself with its last command, so signals reach Triton.
        with _running(["bash", "-c", f"{command} {words}"], env=environment) as server:
            server.http_port, server.grpc_port = http, grpc
            deadline = time.monotonic() + PATIENCE
            while not (listens(http) and listens(grpc)):
                if server.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"tritonserver did not start:\n{server.log()}")
                time.sleep(0.05)
            yield server
