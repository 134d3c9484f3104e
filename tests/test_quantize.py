"""INT8 files: what is quantised, the report, the samples, and the other commands."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import opgraft
from opgraft import ops
from opgraft._onnx.pictures import PREPARATION, Preparation
from opgraft._onnx.quantized import INT8_ERROR
from opgraft.runtime._int8 import respell_for_cpu
from opgraft.runtime._onnx_runner import OnnxRunner
from opgraft.runtime._verify import verify

from .test_commands import run

SHAPE = 1, 3, 16, 16


class Classifier(nn.Module):
    """One input channel of `lossy` is huge and unused, so one scale loses the others."""

    def __init__(self):
        super().__init__()
        self.stem, self.lossy = nn.Conv2d(3, 16, 3, padding=1), nn.Linear(16, 16)
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 1))
        self.up, self.last = nn.ConvTranspose2d(16, 16, 2, 2), nn.Linear(16, 10)
        self.register_buffer("gains", torch.tensor([300.0] + [1] * 15))
        self.lossy.weight.data[:, 0] = 0

    def forward(self, x):
        x = self.stem(x).relu()
        x = self.up((x + self.block(x)).relu()).flatten(2).transpose(1, 2)
        return self.last(self.lossy(x * self.gains).relu()[:, 5])


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.offsets = nn.Conv2d(3, 8, 2, 2), nn.Conv2d(8, 18, 1)
        self.deform = opgraft.nn.DeformConv2d(8, 8, 3, padding=1)
        self.head, self.embed, self.second = nn.Conv2d(8, 5, 1), nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x):
        x = self.stem(x).relu()
        x = self.deform(x, self.offsets(x))
        rows = self.head(x).flatten(2).transpose(1, 2).sigmoid()
        boxes = torch.cat([8 * rows[..., :2], 8 + 8 * rows[..., 2:4]], 2)
        boxes, scores, *_ = ops.multiclass_nms(boxes, rows[..., 4:], 0.9, 6)
        pooled = ops.roi_align(x, [boxes[0]], 1, 0.5, 2).flatten(1)
        return {
            "boxes": boxes,
            "scores": scores,
            "more": self.second(pooled + self.embed(boxes[0])),
        }


def samples(count=10):
    random = np.random.default_rng(0)
    return ({"x": random.standard_normal(SHAPE, np.float32)} for _ in range(count))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    path, axes = tmp_path_factory.mktemp("int8") / "m.onnx", ({0: "batch"},)
    opgraft.to_onnx(Classifier(), torch.randn(2, *SHAPE[1:]), path, dynamic_shapes=axes)
    return path


@pytest.fixture(scope="module")
def quantized(classifier):
    return opgraft.quantize(classifier, classifier.with_stem("int8"), samples(40), keep=["lossy"])


def measured(path, original):
    runners, feeds = (
        (opgraft.load(each, device="cpu") for each in (path, original)),
        list(samples(40)),
    )
    got, want = (np.stack([r.run(each)["output"] for each in feeds[1::5]]) for r in runners)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_the_file_and_its_report(quantized, classifier):
    assert (quantized.kept, quantized.calibrated_on, quantized.held_out) == (["lossy"], 32, 8)
    assert quantized.quantized == ["stem", "block.0", "block.2", "up", "last"]
    assert quantized.error == pytest.approx(measured(quantized.path, classifier), rel=1e-3)
    assert 1e-3 < quantized.error < 0.03
    assert quantized.size == quantized.path.stat().st_size < quantized.original_size
    onnx.checker.check_model(quantized.path, full_check=True)
    graph = onnx.load(quantized.path).graph
    arrays = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    points = [arrays[n.input[2]] for n in graph.node if n.op_type.endswith("uantizeLinear")]
    assert {(each.dtype.name, each.any()) for each in points} == {("int8", False)}
    assert {each.size for each in points} == {1, 10, 16}
    assert sorted(a.shape for a in arrays.values() if a.ndim > 1 and a.dtype == np.float32) == [
        (16, 16)
    ]


def test_stock_onnx_runtime_fuses_each_convolution(quantized, tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(quantized.path, options, ["CPUExecutionProvider"])
    types = [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node]
    assert (types.count("QLinearConv"), types.count("QLinearAdd")) == (3, 1)


def test_respelling_for_the_cpu_changes_no_result(quantized):
    model, feeds = onnx.load(quantized.path), {"x": 3 * next(samples())["x"]}  # past the ranges
    respell_for_cpu(model)
    assert [node.op_type for node in model.graph.node].count("Clip") == 3
    got, want = (OnnxRunner(each, optimise=False).run(feeds) for each in (model, quantized.path))
    np.testing.assert_array_equal(got["output"], want["output"])


def test_the_costliest_layer_is_named_and_left_by_a_tolerance(classifier, tmp_path):
    plain = opgraft.quantize(classifier, tmp_path / "a.onnx", samples(40))
    assert (next(iter(plain.costs)), plain.kept) == ("lossy", [])
    assert plain.error > 0.05
    assert f"{plain.costs['lossy']:.1e}  lossy" in str(plain)
    report = opgraft.quantize(
        classifier, tmp_path / "b.onnx", samples(40), tolerance=0.03, rank=False
    )
    assert report.kept == ["lossy"]
    assert measured(report.path, classifier) <= 0.03
    with pytest.raises(opgraft.VerificationError, match="even with one layer"):
        opgraft.quantize(classifier, tmp_path / "c.onnx", samples(), tolerance=1e-7)
    assert not (tmp_path / "c.onnx").exists()


def test_keep_takes_modules_and_patterns(classifier, tmp_path):
    report = opgraft.quantize(
        classifier, tmp_path / "m", samples(), keep=["block", "l*"], rank=False
    )
    assert (report.quantized, report.costs) == (["stem", "up"], {})


def test_a_detector_keeps_our_nodes_and_its_coordinates(tmp_path):
    old, new = tmp_path / "m.onnx", tmp_path / "int8.onnx"
    exported = opgraft.to_onnx(Detector(), torch.randn(SHAPE), old)
    report = opgraft.quantize(old, new, samples(20))
    assert report.quantized == ["stem", "offsets", "head", "second"]  # `embed` reads boxes
    assert 0 < report.error < 0.05
    assert any("OpgraftMulticlassNms reads" in name for name in report.errors)
    assert report.costs["second"] > 1e-4  # which only shows if both models keep the same boxes
    graph = onnx.load(new).graph
    makers = {name: node for node in graph.node for name in node.output}
    rounded = {
        makers[n.input[0]].op_type
        for n in graph.node
        if n.op_type == "QuantizeLinear" and n.input[0] != "x"
    }
    assert rounded == {"Conv", "Relu", "OpgraftDeformConv2d", "Add"}
    exact = [
        node for node in graph.node if node.op_type == "Conv" and "/exact" not in node.output[0]
    ]
    assert len(exact) == 2
    nodes = opgraft.load(new, device="cpu", kernels="all").nodes
    assert {node.op_type for node in nodes} == set(exported.nodes)
    assert verify(new, None, {}, {}).mismatch is None
    assert opgraft.build_engine(new, tmp_path / "m.engine", backend="tensorrt_rtx").size


def test_memory_is_flat_in_the_number_of_samples(classifier, tmp_path):
    def peak(count):
        tracemalloc.start()
        opgraft.quantize(classifier, tmp_path / "m.onnx", samples(count), rank=False)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    few = min(peak(10), peak(10))
    assert peak(300) - few < 100 * 4 * np.prod(SHAPE)


def test_the_other_commands(quantized, classifier, tmp_path):
    report = verify(quantized.path, classifier, {}, {})
    assert (report.tolerance, report.mismatch, len(report.runs)) == (0.1, None, 3)
    assert verify(quantized.path, classifier, {}, {}, tolerance=1e-4).mismatch
    shapes, engine = {"x": [SHAPE, SHAPE, (4, *SHAPE[1:])]}, tmp_path / "m.engine"
    assert opgraft.build_engine(quantized.path, engine, shapes=shapes, backend="tensorrt_rtx").size
    assert json.loads(run("bench", quantized.path, "--runs", 3, "--json").stdout)
    model = onnx.load(quantized.path)
    onnx.helper.set_model_props(model, {INT8_ERROR: "0.12"})
    onnx.save(model, tmp_path / "rough.onnx")
    assert verify(tmp_path / "rough.onnx", None, {}, {"usual": {"x": SHAPE}}).tolerance == 0.24


def test_the_command_reads_arrays_and_pictures(classifier, tmp_path):
    model, data = onnx.load(classifier), tmp_path / "my samples"
    model.metadata_props.add(key=PREPARATION, value=Preparation(scale=1 / 128).to_json())
    onnx.save(model, old := tmp_path / "m.onnx")
    (data / "cats").mkdir(parents=True)
    first, second = (each["x"] for each in samples(2))
    np.save(data / "a.npy", first[0])
    np.savez(data / "b.npz", x=second)
    Image.effect_noise((40, 30), 60).save(data / "cats" / "C.JPG")
    (data / "._a.npy").write_text("a resource fork")
    (data / "labels.txt").write_text("cat")
    done = run("quantize", old, "--data", data, "-o", tmp_path / "int8.onnx", "--keep", "lossy")
    assert "5 of 6 layers in INT8" in done.stdout
    assert "calibrated on 2 samples, and measured on 1 others" in done.stdout
    assert "Reading sample 1 of 3" in done.stderr
    with pytest.raises(opgraft.InputError, match=r"C\.JPG: the model does not record how"):
        opgraft.quantize(classifier, tmp_path / "other.onnx", data)
    with pytest.raises(opgraft.InputError, match="would overwrite"):
        opgraft.quantize(old, data / "a.npy", data)


GOOD = next(samples())


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([GOOD], {}, "at least 2 samples"),
        (GOOD, {}, "got one dict"),
        ("nowhere", {}, "not a folder"),
        ([GOOD, {"y": GOOD["x"]}], {}, "cannot use sample 1: .*y"),
        ([GOOD, {"x": GOOD["x"].astype(float)}], {}, "sample 1: expected x to be float32"),
        ([{"x": GOOD["x"][..., :4]}, GOOD], {}, "cannot use sample 0"),
        ([{"x": GOOD["x"] * np.nan}, GOOD], {}, "sample 0: .*NaN"),
        ([GOOD, {"x": GOOD["x"] * np.nan}], {}, "sample 1: .*NaN"),
        (
            [GOOD] * 2,
            {"keep": ["neck"]},
            "no layer is named 'neck'; the layers have names like stem",
        ),
        ([GOOD] * 2, {"keep": ["*"]}, "nothing to quantise"),
        ([GOOD] * 2, {"tolerance": -1}, "at least 0"),
    ],
)
def test_bad_input(given, options, message, classifier, tmp_path):
    with pytest.raises(opgraft.InputError, match=message):
        opgraft.quantize(classifier, tmp_path / "m.onnx", given, **options)
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_not_float32_is_refused(quantized, classifier, tmp_path):
    half = opgraft.convert_onnx(classifier, tmp_path / "half.onnx", precision="fp16").path
    for source, message in ((quantized.path, "quantised already"), (half, "computes in float16")):
        with pytest.raises(opgraft.InputError, match=message):
            opgraft.quantize(source, tmp_path / "m.onnx", samples())
    with pytest.raises(opgraft.InputError, match="is quantised"):
        opgraft.convert_onnx(quantized.path, tmp_path / "m.onnx", precision="fp16")
