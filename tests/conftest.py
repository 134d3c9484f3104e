import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from opgraft.testing import simulator

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPGRAFT_CACHE", str(Path(__file__).parents[1] / "build" / "cache"))
pytest.register_assert_rewrite("tests.support")
collect_ignore = ["extensions/assorted"]  # its tests run where it is installed

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=6)
settings.load_profile("seeded")


def pytest_configure():
    if simulator.ACTIVE:
        from .support import torch_kernels

        torch_kernels.install()


def pytest_terminal_summary(terminalreporter):
    if simulator.ACTIVE:
        terminalreporter.write_line("These tests ran on the simulator, not on a GPU.")


def pytest_itemcollected(item):
    if "tensorrt_stand_in" in item.fixturenames:
        item.add_marker("gpu")


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of torch again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _repeatable():
    """Seeded, and with true fp32 products unless a test asks for TF32."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def _no_simulator_faults():
    """A host may swallow the error that a fault gives it."""
    yield
    if simulator.ACTIVE:
        assert simulator.take_faults() == []


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A model that calls every operator, and its file, with dynamic shapes."""
    import opgraft

    from .support.models import DYNAMIC, Everything, clip

    torch.manual_seed(0)
    model, path = Everything().eval(), tmp_path_factory.mktemp("exported") / "every thing.onnx"
    opgraft.to_onnx(model, clip(), path, dynamic_shapes=DYNAMIC)
    return model, path


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    from opgraft.testing import _backends as backends

    if request.param == "cuda":
        backends.need_torch_gpu()
    return request.param


@pytest.fixture
def tensorrt_stand_in(monkeypatch):
    """Puts fake_tensorrt.py in place of TensorRT. A test that uses it is in the `gpu` suite."""
    from opgraft.runtime import _tensorrt
    from opgraft.testing import _backends as backends
    from opgraft.testing import _gpu as gpu

    gpu.need_gpu()
    backends.need_package("tensorrt_rtx")
    backends.plugin_library()
    from .support import fake_tensorrt

    monkeypatch.setitem(sys.modules, "tensorrt", fake_tensorrt.tensorrt())
    _tensorrt.backend.cache_clear()
    yield
    gc.collect()
    _tensorrt.backend.cache_clear()


@pytest.fixture
def calls(monkeypatch):
    """Those that the runner makes to the driver, with their arguments."""
    from opgraft.runtime import _cuda

    made, call = [], _cuda.call
    monkeypatch.setattr(_cuda, "call", lambda *args: (made.append(args), call(*args))[1])
    return made


@pytest.fixture
def engine(tensorrt_stand_in, exported, tmp_path):
    from .support.engines import build
    from .support.models import PROFILE

    return build(exported[1], tmp_path / "m.engine", shapes=PROFILE).path
