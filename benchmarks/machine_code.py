"""Counts the instructions in the hot part of a CUDA kernel's machine code."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]+)\*/\s+(.*?)\s*;", re.MULTILINE)


def _search_path() -> str:
    """NVIDIA's wheels keep their programs in a folder of their own."""
    wheels = find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or ()
    tools = [str(each) for folder in folders for each in Path(folder).glob("cu*/bin")]
    return os.pathsep.join([*tools, os.environ["PATH"]])


def demangled(text: str) -> str:
    return subprocess.check_output(["c++filt"], input=text, text=True)


@functools.cache
def kernels(library: str, architecture: int | None = None) -> tuple[int, dict[str, str]]:
    """Each kernel's listing, by default for the newest architecture that was built."""
    if not (cuobjdump := shutil.which("cuobjdump", path=_search_path())):
        raise ModuleNotFoundError(name="cuobjdump")
    listing = subprocess.check_output([cuobjdump, "-lelf", library], text=True)
    architecture = architecture or max(map(int, re.findall(r"sm_(\d+)", listing)))
    dump = subprocess.check_output(
        [cuobjdump, "-sass", "-arch", f"sm_{architecture}", library],
        env={"PATH": _search_path()},
        stderr=subprocess.DEVNULL,
        text=True,
    )
    pieces = (piece.partition("\n") for piece in demangled(dump).split("Function : ")[1:])
    return architecture, {name: code for name, _, code in pieces}


def _loops(code: dict[int, str]) -> Iterator[range]:
    for address, text in code.items():
        if (branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) and int(branch[1], 16) < address:
            yield range(int(branch[1], 16), address + 1)


@dataclass(frozen=True)
class HotPart:
    """The innermost loop with the most of some instruction, or else all that is in no loop."""

    instructions: list[str]
    marks: int

    @classmethod
    def of(cls, listing: str, mark: str) -> "HotPart":
        found = _INSTRUCTION.findall(listing)
        code = {int(address, 16): text for address, text in found if not text.startswith("NOP")}

        def marks(loop: range) -> int:
            return sum(bool(re.search(mark, text)) for at, text in code.items() if at in loop)

        loops = list(_loops(code))
        marked = [loop for loop in loops if marks(loop)]
        inner = [
            a for a in marked if not any(b != a and b.start in a and b[-1] in a for b in marked)
        ]
        if best := max(inner, key=lambda loop: (marks(loop), -len(loop)), default=None):
            chosen = [text for at, text in code.items() if at in best]
        else:
            chosen = [text for at, text in code.items() if not any(at in loop for loop in loops)]
        return cls(chosen, sum(bool(re.search(mark, text)) for text in chosen))

    def count(self, pattern: str) -> int:
        return sum(bool(re.search(pattern, text)) for text in self.instructions)
