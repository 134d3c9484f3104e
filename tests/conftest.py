import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=6)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of torch again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _repeatable():
    """Seeded, and with true fp32 products unless a test asks for TF32."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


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
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    return request.param


@pytest.fixture
def driver(monkeypatch):
    """Puts the stand-ins of fake_gpu.py in place of the CUDA driver and TensorRT."""
    from opgraft.runtime import _cuda, _tensorrt

    from .support import backends

    if not _cuda.why_no_gpu():
        pytest.skip("made-up handles must not reach a real driver")
    backends.need_package("tensorrt_rtx")
    backends.plugin_library()
    from .support import fake_gpu

    fake = fake_gpu.Driver()
    monkeypatch.setattr(_cuda, "_driver", lambda: fake)
    monkeypatch.setitem(sys.modules, "tensorrt", fake_gpu.tensorrt())
    _tensorrt.backend.cache_clear()
    yield fake
    gc.collect()
    _tensorrt.backend.cache_clear()
