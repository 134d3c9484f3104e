"""Engines from TensorRT-RTX's real parser and builder, which need no GPU."""

import importlib.util

import onnx
import pytest

import opgraft
from opgraft.runtime import _cuda, _tensorrt

from .cases import OPERATORS, find
from .support import backends
from .support.models import PROFILE

pytest.importorskip("tensorrt_rtx", reason="the [rtx] extra is not installed")

NODES = [find(name, "small") for name, each in OPERATORS.items() if each.descriptor.onnx_type]
VARIANTS = [
    find("temporal_interlace", "all_channels"),
    find("batch_norm", "per_activation"),
    find("batch_norm_add", "channels_last"),
    find("masked_conv2d", "channels_last"),
    find("deform_conv2d", "odd_channels_last"),
    find("box_iou_rotated", "aligned"),
]


def build(source, path, **options):
    return opgraft.build_engine(
        source, path, **{"backend": "tensorrt_rtx", "shapes": PROFILE} | options
    )


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, dtype) for case in NODES for dtype in ("float32", "float16", "bfloat16")]
    + [(case, "float32") for case in VARIANTS],
    ids=str,
)
def test_each_operator_builds(case, dtype, tmp_path):
    inputs = case.inputs([each for each in case.op.signatures if each[0] == dtype][-1], graph=True)
    (tmp_path / "m.onnx").write_bytes(
        backends.model_of(case, inputs, dynamic=False).SerializeToString()
    )
    report = build(tmp_path / "m.onnx", tmp_path / "m.engine", shapes=None)
    assert [(node.op_type, node.runs_as) for node in report.nodes] == [(case.op.onnx_type, "body")]
    assert _tensorrt.engine_backend(tmp_path / "m.engine") == "tensorrt_rtx"


def test_a_stock_parser_takes_the_file_as_it_is(exported):
    backend = _tensorrt.backend("tensorrt_rtx")
    builder = backend.trt.Builder(backend.logger)
    network = builder.create_network(0)
    parser = backend.trt.OnnxParser(network, backend.logger)
    assert parser.parse_from_file(str(exported[1])), backend.take_errors()


def test_dynamic_shapes_and_a_truncated_engine(exported, tmp_path):
    path, cache = tmp_path / "m.engine", tmp_path / "timing.cache"
    report = build(exported[1], path, timing_cache=cache)
    assert "left alone" in str(report)
    assert not cache.exists()
    assert report.size == path.stat().st_size
    if _cuda.why_no_gpu():
        with pytest.raises(opgraft.UnavailableError, match="no GPU can be used here"):
            opgraft.load(path)
    with pytest.raises(opgraft.InputError, match="runs only on a GPU"):
        opgraft.load(path, device="cpu")
    for size in (report.size - 1, 100, 10, 0):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(
            opgraft.InputError, match="is truncated" if size else "not a TensorRT engine"
        ):
            opgraft.load(path)


LOW, USUAL, HIGH = PROFILE["x"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"y": PROFILE["x"]}}, "no input 'y'; its inputs are x"),
        ({"shapes": {"x": USUAL}}, r"as \(min, opt, max\)"),
        ({"shapes": {"x": (HIGH, USUAL, LOW)}}, "min <= opt <= max"),
        ({"shapes": {"x": (LOW, USUAL, (3, 5, 3, 16, 16))}}, r"x of shape \[batch, 4,"),
        ({"kernels": "all"}, "TensorRT-RTX runs no plugins"),
        ({"kernels": "some"}, "kernels to be one of"),
        ({"backend": "tvm"}, "backend to be one of"),
    ],
)
def test_bad_requests_leave_the_earlier_engine(exported, tmp_path, options, message):
    (path := tmp_path / "m.engine").write_bytes(b"the earlier engine" * 99)
    with pytest.raises(opgraft.OpgraftError, match=message):
        build(exported[1], path, **options)
    assert path.read_bytes() == b"the earlier engine" * 99
    assert list(tmp_path.iterdir()) == [path]


def test_the_source_is_never_overwritten(exported):
    with pytest.raises(opgraft.InputError, match="would overwrite"):
        build(exported[1], exported[1])


def test_an_unknown_node_is_named(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18, "x": 1]>
        g (float[4] a) => (float[4] b) { [odd] b = x.Odd(a) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    with pytest.raises(opgraft.InputError, match=r"cannot parse .* node odd \(Odd\)"):
        build(tmp_path / "m.onnx", tmp_path / "m.engine", shapes=None)


def test_a_missing_builder_names_its_extra(exported, tmp_path):
    if importlib.util.find_spec("tensorrt"):
        pytest.skip("TensorRT is installed")
    with pytest.raises(opgraft.UnavailableError, match=r"\[tensorrt\] extra"):
        build(exported[1], tmp_path / "m.engine", backend="tensorrt")
