"""An engine behind the server."""

import sys

import numpy as np
import pytest

import opgraft
from opgraft.testing import _backends as backends

from . import models
from .support import INVALID, assert_same, floats, infer, refused

pytestmark = pytest.mark.gpu
PROFILE = {"x": [(1, 1), (2, 4), (3, 8)]}


@pytest.fixture(params=["stand-in", "real"])
def engine_server(request, start, tmp_path, workers):
    if request.param == "real":
        backends.need_engines("tensorrt_rtx")
        backend, module = "auto", "opgraft"
    else:
        request.getfixturevalue("tensorrt_stand_in")
        backend, module = "tensorrt", "tests.serve.faked"
    path = tmp_path / "double.engine"
    opgraft.build_engine(models.write(tmp_path, "double"), path, shapes=PROFILE, backend=backend)
    flags = "--max-batch=8", f"--workers={workers}"
    return start(path, *flags, program=[sys.executable, "-m", module])


@pytest.mark.parametrize("workers", [1, 2])
def test_an_engine_is_served_within_its_profile(engine_server):
    assert "batches of up to 3, as the engine's profile stops at 3" in engine_server.log()
    x = floats(3, 8)
    for protocol in ("http", "grpc"):
        for shape in [(4, 8), (1, 9)]:
            with refused(INVALID, r"outside the engine's profile of \[1, 1\] to \[3, 8\]"):
                infer(engine_server, protocol, "double", x=np.ones(shape, np.float32))
        assert_same(infer(engine_server, protocol, "double", x=x), 2 * x)
