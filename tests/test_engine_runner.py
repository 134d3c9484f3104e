"""The builder's plugin path and the engine runner, against the stand-ins in fake_gpu.py."""

import gc
import pickle
import sys
import types

import numpy as np
import onnx
import pytest
import torch

import opgraft
from opgraft.runtime import DeviceArray
from opgraft.runtime._model import our_nodes

from .support.case import assert_close
from .support.models import PROFILE, clip

pytest.importorskip("tensorrt_rtx", reason="the stand-ins borrow its enumerations")
from .support import fake_gpu


def build(source, path, **options):
    return opgraft.build_engine(source, path, **{"backend": "tensorrt", "verify": False} | options)


@pytest.fixture
def engine(driver, exported, tmp_path):
    return build(exported[1], tmp_path / "m.engine", shapes=PROFILE).path


@pytest.mark.parametrize("kind", fake_gpu.FAKED, ids=lambda kind: kind.__name__)
def test_the_stand_ins_have_only_real_methods(kind):
    names = {name for name in vars(kind) if not name.startswith("_")}
    assert names
    assert names <= set(dir(getattr(fake_gpu.real, kind.__name__)))


@pytest.mark.parametrize(("kernels", "bodies"), [("auto", 2), ("all", 0), ("none", 7)])
def test_the_parser_is_left_no_choice(driver, exported, tmp_path, kernels, bodies):
    path = tmp_path / "m.engine"
    report = build(exported[1], path, shapes=PROFILE, kernels=kernels, tf32=False)
    parsed = onnx.load_from_string(pickle.loads(path.read_bytes()[len(fake_gpu.HEADER) :])[0])
    plugins = [node.name for node in report.nodes if node.runs_as == "plugin"]
    assert len(report.nodes) - len(plugins) == bodies
    assert [node.name for node in our_nodes(parsed)] == plugins
    assert not parsed.functions
    assert "If" not in {node.op_type for node in parsed.graph.node}
    assert all(onnx.helper.get_node_attr_value(node, "tf32") == 0 for node in our_nodes(parsed))
    assert sys.modules["tensorrt"].loaded == [opgraft.tensorrt_library()] * bool(plugins)


def test_a_node_that_did_not_become_a_plugin_fails_the_build(
    driver, exported, tmp_path, monkeypatch
):
    monkeypatch.setattr("opgraft.runtime._build.drop_bodies", lambda *_: None)
    with pytest.raises(opgraft.OpgraftError, match="did not make plugins of shift/tin_shift"):
        opgraft.build_engine(exported[1], tmp_path / "m.engine", shapes=PROFILE, backend="tensorrt")


def test_the_timing_cache_is_read_and_written(driver, exported, tmp_path):
    cache, options = tmp_path / "timing.cache", {"backend": "tensorrt", "verify": False}
    for expected in (b"+", b"++"):
        opgraft.build_engine(exported[1], tmp_path / "m.engine", timing_cache=cache, **options)
        assert cache.read_bytes() == expected
    cache.write_bytes(b"notes")
    with pytest.raises(opgraft.InputError, match="is not a timing cache"):
        opgraft.build_engine(exported[1], tmp_path / "m.engine", timing_cache=cache, **options)
    assert cache.read_bytes() == b"notes"


def test_host_arrays_at_several_shapes(driver, engine, exported):
    runner = opgraft.load(engine)
    assert (runner.backend, runner.device) == ("tensorrt", "cuda:0")
    clips = [clip(1, 4, 5), clip(3, 12, 9), clip(2, 7, 9).transpose(3, 4)]
    results = [runner.run({"x": x.numpy()}) for x in clips]
    for x, result in zip(clips, results, strict=True):
        for got, want in zip(result.values(), exported[0](x), strict=True):
            assert_close(got, want)
    del runner
    gc.collect()
    assert not driver.memory


def test_device_arrays_are_not_copied(driver, engine, exported):
    runner, x = opgraft.load(engine), clip()
    expected = exported[0](x)[0]
    given = fake_gpu.ForeignArray(driver, x.numpy(), stream=7)
    target = fake_gpu.ForeignArray(driver, np.zeros(expected.shape, "float32"))
    driver.calls.clear()
    stream = types.SimpleNamespace(cuda_stream=5)
    assert runner.run({"x": given}, outputs={"output_0": target}, stream=stream) == {
        "output_0": target
    }
    assert_close(target.host, expected)
    assert (runner._context._addresses["x"], runner._context._stream) == (given.address, 5)
    assert [call for call in driver.calls if "Memcpy" in call[0] or "Synchronize" in call[0]] == [
        ("cuStreamSynchronize", 7)
    ]


def test_device_results_belong_to_the_caller(driver, engine, exported):
    runner, clips = opgraft.load(engine), [clip(), clip()]
    given = [
        fake_gpu.ForeignArray(driver, x.numpy(), offset)
        for x, offset in zip(clips, (0, 4), strict=True)
    ]
    results = [runner.run({"x": array})["output_1"] for array in given]
    assert ("cuCtxSynchronize",) in driver.calls
    del runner
    gc.collect()
    for x, result in zip(clips, results, strict=True):
        assert isinstance(result, DeviceArray)
        assert result.__cuda_array_interface__["data"][0] in driver.memory
        assert_close(result.numpy(), exported[0](x)[1])


def test_an_output_whose_shape_depends_on_the_data(driver, tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18]>
        g (float[4] x) => (int64[1, n] y) { y = NonZero(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    opgraft.build_engine(tmp_path / "m.onnx", tmp_path / "m.engine", backend="tensorrt")
    result = opgraft.load(tmp_path / "m.engine").run({"x": torch.tensor([0.0, 2, 0, 3])})
    assert result["y"].tolist() == [[1, 3]]


def test_refusals(driver, engine):
    runner = opgraft.load(engine)
    with pytest.raises(
        opgraft.InputError,
        match=r"\[4, 4, 3, 9, 7\], outside the engine's profile of \[1, 4, 3, 4, 4\] to",
    ):
        runner.run({"x": clip(4)})
    with pytest.raises(opgraft.InputError, match="device array x to be contiguous"):
        runner.run({"x": fake_gpu.ForeignArray(driver, clip().numpy(), strides=(4,) * 5)})
    small = fake_gpu.ForeignArray(driver, np.zeros((4, 5, 9, 7), "float32"))
    with pytest.raises(opgraft.InputError, match=r"array for output_0 of shape \[8, 5, 9, 7\]"):
        runner.run({"x": clip()}, outputs={"output_0": small})
    assert runner.run({"x": clip()})["output_0"].shape == (8, 5, 9, 7)
    with pytest.raises(opgraft.UnavailableError, match="no cuda:1; this machine has 1"):
        opgraft.load(engine, device="cuda:1")
    engine.write_bytes(engine.read_bytes()[:-99])
    with pytest.raises(
        opgraft.InputError, match=r"truncated .*: Size specified in header does not match"
    ):
        opgraft.load(engine)
