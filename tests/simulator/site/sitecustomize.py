"""Python runs this as it starts, in the processes that have this folder on their PYTHONPATH.

The stand-ins are loaded before any host, so each host binds to them in place of the real libraries.
"""

import ctypes
import os

import opgraft

folder = os.environ["OPGRAFT_SIMULATOR"]
for name in ("cudart", "cuda", "cudnn"):
    ctypes.CDLL(os.path.join(folder, f"lib{name}.so"), ctypes.RTLD_GLOBAL)
opgraft.__path__.insert(0, folder)  # its _lib/ has our libraries, linked against the stand-ins
