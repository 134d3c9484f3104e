"""Files that earlier releases wrote keep loading. Those in stored/ are never regenerated."""

from pathlib import Path

import numpy as np
import pytest

import opgraft

from .support.case import assert_close

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("kernels", ["all", "none"])
def test_version_1(kernels):
    arrays = np.load(STORED / "version_1.npz")
    runner = opgraft.load(STORED / "version_1.onnx", device="cpu", kernels=kernels)
    assert len(runner.nodes) == 7
    for name, result in runner.run({"x": arrays["x"]}).items():
        assert_close(result, arrays[name])
