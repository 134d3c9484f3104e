"""Writes C++ with a stub for each function of some CUDA libraries. Each reports its own name.

Hosts bind every symbol as they load. The stubs are weak, so the simulator's own functions win.
Usage: stubs.py OUTPUT SOURCE..., where a source is a library, or the driver's header.
"""

import re
import subprocess
import sys
from pathlib import Path


def functions_of(source: str) -> list[str]:
    if source.endswith(".h"):  # there is no driver here to ask
        header = Path(source).read_text()
        first_versions = re.findall(r"CUresult\s+CUDAAPI\s+(cu[A-Za-z0-9]+)\s*\(", header)
        return first_versions + re.findall(r"#define\s+cu\w+\s+(?:\w+\()?(cu\w+_v\d)", header)
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", source], text=True)
    return re.findall(r" T (_*cu\w+)", symbols)


output, *sources = sys.argv[1:]
lines = ['extern "C" int simulator_lacks(const char*);']
for name in sorted({name for source in sources for name in functions_of(source)}):
    lines.append(f'extern "C" [[gnu::weak]] int {name}() {{ return simulator_lacks("{name}"); }}')
Path(output).write_text("\n".join(lines) + "\n")
