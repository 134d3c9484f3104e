"""Compilers and other programs for wheels and for tests, which are kept in build/toolchains."""

import asyncio
import subprocess
import sys
import sysconfig
from pathlib import Path

import rattler

FOLDER = Path(__file__).resolve().parents[1] / "build" / "toolchains"
GLIBC_MINOR, GCC = 28, "14"
CUDA_12, CUDA_13 = "12.9", "13.0"
MACHINES = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


def conda(name: str, *packages: str, machine: str = "x86_64") -> Path:
    """A folder that has these packages of conda-forge."""

    async def install(prefix: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            platforms=[MACHINES[machine], "noarch"],
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, show_progress=False)

    prefix = FOLDER / name
    if not (done := prefix / "installed").exists():
        print(f"Installing {', '.join(packages)}", file=sys.stderr)
        asyncio.run(install(prefix))
        done.touch()
    return prefix


def pypi_for_aarch64(name: str, *requirements: str) -> Path:
    """A folder that has these packages of PyPI."""
    folder = FOLDER / name
    if not folder.exists():
        platforms = [f"--platform=manylinux{each}_aarch64" for each in ("2014", "_2_28")]
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        subprocess.run([*pip, *platforms, f"--target={folder}", *requirements], check=True)
    return folder


def compiler(machine: str) -> Path:
    """A g++ that has the headers and libraries of an old glibc."""
    platform = MACHINES[machine]
    prefix = conda(machine, f"gxx_impl_{platform} {GCC}.*", f"sysroot_{platform} 2.{GLIBC_MINOR}.*")
    return prefix / "bin" / f"{machine}-conda-linux-gnu-g++"


def nvcc(cuda: int) -> Path:
    if cuda == 12:  # NVIDIA's wheels of CUDA 12 have no nvcc
        return conda("cuda-12", f"cuda-nvcc-impl {CUDA_12}.*") / "bin" / "nvcc"
    return Path(sysconfig.get_path("platlib"), "nvidia", "cu13", "bin", "nvcc")


def cuda_libraries_for_aarch64() -> Path:
    folder = pypi_for_aarch64("cudart-aarch64", f"nvidia-cuda-runtime=={CUDA_13}.*")
    return folder / "nvidia" / "cu13" / "lib"


def emulated_python(*paths: Path) -> list[str]:
    """The command for an aarch64 Python under qemu-user, which imports numpy and from `paths`."""
    qemu = conda("qemu", "qemu-execve-aarch64") / "bin" / "qemu-execve-aarch64"
    version = sysconfig.get_python_version()
    python = conda("python-aarch64", f"python {version}.*", machine="aarch64")
    packages = pypi_for_aarch64("numpy-aarch64", "numpy", "ml-dtypes")
    system = compiler("aarch64").parents[1] / "aarch64-conda-linux-gnu" / "sysroot"
    variables = {
        "PYTHONPATH": ":".join(map(str, [packages, *paths])),
        "LD_LIBRARY_PATH": python / "lib",
    }
    settings = [word for name, value in variables.items() for word in ("-E", f"{name}={value}")]
    return list(map(str, [qemu, "-L", system, *settings, python / "bin" / "python"]))
