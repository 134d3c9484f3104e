"""precision="fp16" and "bf16"."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto

import opgraft
from benchmarks import zoo

from .rewrites.common import Model
from .support.models import DYNAMIC, PROFILE, Everything, amplifier, clip

NARROW = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}


def input_types(path):
    """For each op type, the element types of the inputs of each such node."""
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    types = {
        v.name: v.type.tensor_type.elem_type
        for v in [*graph.input, *graph.value_info, *graph.output]
    }
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    found = {}
    for node in graph.node:
        found.setdefault(node.op_type, []).append([types.get(name) for name in node.input])
    assert {types[v.name] for v in [*graph.input, *graph.output]} == {TensorProto.FLOAT}
    return found


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.slow
def test_our_nodes_keep_statistics_and_offsets_wide(precision, tmp_path):
    path, narrow, wide = tmp_path / "m.onnx", NARROW[precision], TensorProto.FLOAT
    report = opgraft.to_onnx(
        Everything(), clip(), path, dynamic_shapes=DYNAMIC, precision=precision
    )
    assert max(check.error for check in report.checks) > 1e-5
    types = input_types(path)
    assert types["Conv"] == [[narrow] * 3]
    assert types["OpgraftBatchNorm"] == [[narrow, wide, wide, wide, wide]]
    assert types["OpgraftTemporalInterlace"] == [[narrow, wide, wide]]
    assert types["OpgraftMaskedConv2d"] == [[narrow, TensorProto.INT32, narrow, narrow]]
    assert {inputs[0] for inputs in types["ReduceMean"]} == {wide}
    assert opgraft.build_engine(
        path, tmp_path / "m.engine", shapes=PROFILE, backend="tensorrt_rtx"
    ).size


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.slow
def test_a_transformer(precision, tmp_path):
    entry, path = zoo.detr(True), tmp_path / "m.onnx"
    opgraft.to_onnx(entry.model, entry.example, path, precision=precision)
    types = input_types(path)
    assert {inputs[0] for kind in ("Conv", "MatMul") for inputs in types[kind]} == {
        NARROW[precision]
    }
    assert {inputs[0] for kind in ("LayerNormalization", "Softmax") for inputs in types[kind]} == {
        TensorProto.FLOAT
    }
    assert opgraft.build_engine(path, tmp_path / "m.engine", backend="tensorrt_rtx").size


def test_coordinates_sums_and_extreme_constants_stay_wide(tmp_path):
    def function(m, x):
        y = m.conv(x)
        grid = (y[:, :2].tanh() * 0.5).permute(0, 2, 3, 1)
        hidden = y.masked_fill(x > 1, torch.finfo(torch.float32).min).softmax(1)
        return F.grid_sample(y, grid, align_corners=True), (y * y).sum() / 1e6, hidden

    model = Model(function, conv=torch.nn.Conv2d(3, 3, 1))
    report = opgraft.to_onnx(
        model,
        torch.randn(1, 3, 400, 400) + 0.5,
        tmp_path / "m.onnx",
        precision="fp16",
        tolerance=0.2,
    )
    assert report.notes == []
    types = input_types(tmp_path / "m.onnx")
    assert types["Conv"][0][0] == TensorProto.FLOAT16
    for kind in ("GridSample", "Tanh", "ReduceSum", "Mul", "Where"):
        assert TensorProto.FLOAT16 not in {each for inputs in types[kind] for each in inputs}, kind


def test_an_overflow_is_named(tmp_path):
    x, path = torch.ones(2, 4), tmp_path / "m.onnx"
    with pytest.raises(
        opgraft.InputError, match=r"the weight 0\.weight reaches 1e\+05, which overflows float16"
    ):
        opgraft.to_onnx(amplifier(1e5), x, path, precision="fp16")
    with pytest.raises(
        opgraft.VerificationError, match=r"linear_1 \(from Gemm in 1\) reaches 9e\+04"
    ):
        opgraft.to_onnx(amplifier(300), x, path, precision="fp16")
    assert not path.exists()
    assert opgraft.to_onnx(amplifier(300), x, path, precision="bf16").checks
    (note,) = opgraft.to_onnx(amplifier(300, torch.nn.Sigmoid()), x, path, precision="fp16").notes
    assert "still right" in note
    with pytest.raises(opgraft.InputError, match="precision to be one of"):
        opgraft.to_onnx(amplifier(1), x, path, precision="int8")
