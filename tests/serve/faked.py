"""The real command, on the stand-in for TensorRT."""

import sys

from opgraft._cli import main

from ..support import fake_tensorrt

sys.modules["tensorrt"] = fake_tensorrt.tensorrt()
main()
