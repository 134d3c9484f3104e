"""The real command, on the stand-ins for the CUDA driver and TensorRT."""

import sys

from opgraft._cli import main
from opgraft.runtime import _cuda

from ..support import fake_gpu

driver = fake_gpu.Driver()
_cuda._driver = lambda: driver
sys.modules["tensorrt"] = fake_gpu.tensorrt()
main()
