"""After a decision, a difference passes only if rounding explains it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper

import opgraft
from opgraft._check.comparing import count_outliers
from opgraft._check.margins import toward

from ..rewrites.common import Model
from ..support import graphs
from .support import (
    Detector,
    Segmenter,
    change_weight,
    edited,
    nodes,
    picture,
    spoil_exports,
    verify,
)

DECISIONS = {
    "argmax": lambda y: y.argmax(1),
    "softmax and max": lambda y: tuple(y.softmax(1).max(1)),
    "argmin": lambda y: y.argmin(1, keepdim=True).to(torch.uint8),
    "threshold": lambda y: (y.sigmoid() > 0.3).float(),
    "kept values": lambda y: y[y < -0.1],
    "smallest": lambda y: y.flatten(2).topk(200, largest=False)[1],
    "sort": lambda y: y[0, 0].argsort(0),
    "rounding": lambda y: ((y * 3).floor(), (y * 3).long()),
    "peaks": lambda y: y * (F.max_pool2d(y, 3, 1, 1) == y),
    "masked argmax": lambda y: y.masked_fill(torch.arange(19)[:, None, None] > 4, -1e4).argmax(1),
}


def flips(report):
    return sum(check.flipped for check in report.checks)


@pytest.mark.parametrize("kind", DECISIONS)
@pytest.mark.more
def test_near_ties_pass_in_fp16(kind, tmp_path):
    model = Segmenter(DECISIONS[kind])
    report = opgraft.to_onnx(model, picture(128), tmp_path / "m.onnx", precision="fp16")
    assert flips(report) > 0
    assert f"{report.checks[0].flipped} near ties fell the other way" in str(report)


@pytest.mark.parametrize(
    ("nms", "precision", "rewrite"),
    [
        ("padded", "fp16", True),
        ("padded", "bf16", True),
        ("torchvision", "fp16", True),
        ("torchvision", "fp16", False),
    ],
)
def test_a_detector_passes(nms, precision, rewrite, tmp_path):
    path = tmp_path / "m.onnx"
    assert flips(
        opgraft.to_onnx(Detector(nms), picture(), path, precision=precision, rewrite=rewrite)
    )


class Upright(torch.nn.Module):
    """As a rotated detector's second stage asks of each chosen box, for each class."""

    def __init__(self, classes):
        super().__init__()
        self.corners = torch.nn.Conv1d(4, 4, 1, bias=False)
        self.corners.weight.data = 1.01 * torch.eye(4)[..., None]
        self.growth = torch.nn.Parameter(1 + torch.rand(classes))

    def forward(self, boxes, logits):
        rows = torch.cat([self.corners(boxes.T).T, logits.sigmoid()[:, None]], 1)
        x1, y1, x2, y2, _ = rows[logits.topk(20)[1]].T[..., None]
        widths, heights = (x2 - x1) * self.growth, (y2 - y1) * self.growth
        return torch.where(widths > heights, widths, heights)


@pytest.mark.parametrize("classes", [1, 15])
def test_a_slivers_side_has_the_error_of_its_corners(classes, tmp_path):
    boxes = torch.cat([10 * torch.rand(30, 2), 30 + 100 * torch.rand(30, 2)], 1)
    boxes[-1, ::2] = torch.tensor([127.8, 127.94])
    model, inputs = Upright(classes), (boxes, torch.linspace(-3, 3, 30))
    path = opgraft.to_onnx(model, inputs, tmp_path / "m.onnx", precision="fp16").path
    assert verify(edited(path, change_weight("growth", lambda w: w * 1.05)), path).mismatch


def test_exact_ties_may_fall_in_any_order(tmp_path):
    model = Model(lambda _, x: (x.relu().topk(700)[1], (x > 0).long().topk(300)[1]))
    assert flips(opgraft.to_onnx(model, torch.randn(1000), tmp_path / "m.onnx"))


def test_argsort_of_a_dynamic_length(tmp_path):
    model, dynamic = Model(lambda _, x: x.argsort()), (({0: "n"},),)
    report = opgraft.to_onnx(model, torch.randn(50), tmp_path / "m.onnx", dynamic_shapes=dynamic)
    assert [(check.error, check.flipped) for check in report.checks] == [(0, 0), (0, 0)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For each model: its input, its fp32 and fp16 files, and its results as saved from PyTorch."""
    torch.manual_seed(0)
    found = {}
    for name, model, x in [
        ("segmenter", Segmenter(), picture(256)),
        ("detector", Detector(), picture()),
        ("ranker", Detector(None, best=1600), picture()),
    ]:
        folder = tmp_path_factory.mktemp(name)
        for precision in (None, "fp16"):
            path = folder / f"{precision or 'fp32'}.onnx"
            outputs = opgraft.to_onnx(model, x, path, precision=precision, verify=False).outputs
        results = torch.utils._pytree.tree_leaves(model(x))
        arrays = {key: each.detach().numpy() for key, each in zip(outputs, results, strict=True)}
        np.savez(folder / "saved.npz", x=x.numpy(), **arrays)
        found[name] = model, x, folder
    return found


@pytest.mark.parametrize("name", ["segmenter", "detector", "ranker"])
@pytest.mark.parametrize("reference", ["fp32.onnx", "fp16.onnx", "saved.npz"])
@pytest.mark.more
def test_verify_passes_near_ties(files, name, reference):
    _, x, folder = files[name]
    report = verify(folder / "fp16.onnx", folder / reference, {"x": x.numpy()})
    assert report.mismatch is None
    assert report.runs[0].flipped > 0
    assert "fell the other way" in str(report)


def set_attribute(name, value):
    def edit(model):
        (attr,) = (a for node in model.graph.node for a in node.attribute if a.name == name)
        attr.CopyFrom(helper.make_attribute(name, value))

    return edit


def change_output(name, op_type, operand):
    def edit(model):
        (node,) = (node for node in model.graph.node if name in node.output)
        for each in model.graph.node:
            each.input[:] = ["right" if source == name else source for source in each.input]
        node.output[list(node.output).index(name)] = "right"
        model.graph.initializer.append(numpy_helper.from_array(operand, "operand"))
        model.graph.node.append(helper.make_node(op_type, ["right", "operand"], [name]))

    return edit


def swapping(first, second, count):
    order = np.arange(count)
    order[[first, second]] = second, first
    return order


def all_but(row, count):
    return (np.arange(count) != row).astype(np.float32)


FAULTS = {
    "a class wins by a margin": (
        "segmenter",
        change_weight("classes.bias", lambda b: b + 0.03 * (np.arange(19) == 3)),
    ),
    "detections are suppressed": ("detector", set_attribute("iou_threshold", 0.48)),
    "a box has another's score": (
        "detector",
        change_output("boxes", "Gather", swapping(3, 60, 400)),
    ),
    "one score in 1,600 is lost": ("ranker", change_output("scores", "Mul", all_but(1599, 1600))),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.more
def test_a_real_fault_still_fails(files, fault, precision, tmp_path, monkeypatch):
    name, edit = FAULTS[fault]
    model, x, folder = files[name]
    path = edited(folder / f"{precision}.onnx", edit)
    for reference in ("fp32.onnx", "saved.npz"):
        assert verify(path, folder / reference, {"x": x.numpy()}).mismatch, reference
    spoil_exports(monkeypatch, edit)
    with pytest.raises(
        opgraft.VerificationError, match=r"(output \w+|a decision reads,) .* nothing was written$"
    ):
        opgraft.to_onnx(model, x, tmp_path / "m.onnx", precision={"fp16": "fp16"}.get(precision))


def test_a_wrong_decision_on_right_inputs_is_named(files):
    _, x, folder = files["segmenter"]

    def edit(model):
        nodes(model, "ArgMax")[0].op_type = "ArgMin"

    report = verify(edited(folder / "fp16.onnx", edit), folder / "fp32.onnx", {"x": x.numpy()})
    assert "(from ArgMin in the model) differs in" in report.mismatch.message


@pytest.mark.parametrize("output", ["i = Identity(j)", "i = GatherElements<axis = 1>(table, j)"])
def test_an_engines_near_ties_pass(tensorrt_stand_in, output, tmp_path, monkeypatch):
    """Where no output shows the choice, the engine is built again to expose it."""
    from ..support import fake_tensorrt

    def evaluate(self, read, original=fake_tensorrt.IExecutionContext._evaluate):
        """With as many bits as TF32 keeps."""
        return original(self, lambda *args: read(*args).astype(np.float16).astype(np.float32))

    monkeypatch.setattr(fake_tensorrt.IExecutionContext, "_evaluate", evaluate)
    graph = "(float[20000, 8] x, float[20000, 8] v) => (int64[20000, 1] i) {%s}"
    graph %= f"""
        n = Neg(x)
        j = ArgMax<axis = 1>(n)
        shape = Shape(v)
        codes = Constant<value_ints = [5, 3, 9, 20, 11, 17, 13, 40]>()
        table = Expand(codes, shape)
        {output}"""
    source = graphs.write(tmp_path, graph)
    built = opgraft.build_engine(source, tmp_path / "m.engine", backend="tensorrt", verify=True)
    assert built.flipped > 0
    report = verify(built.path, source)
    assert (report.mismatch, report.runs[0].flipped) == (None, built.flipped)
    wrong = edited(source, lambda model: setattr(nodes(model, "Neg")[0], "op_type", "Abs"))
    assert verify(built.path, wrong).mismatch.tensor == "i"


def test_inputs_move_only_as_far_as_the_measured_noise():
    random = np.random.default_rng(0)
    own = random.standard_normal(10_000).astype(np.float32)
    other = own * (1 + 3e-4 * random.standard_normal(own.size)).astype(np.float32)
    other[7] += 0.5
    moved = toward(own, other, 1e-2)
    assert np.flatnonzero(moved != other).tolist() == [7]
    assert 0 < moved[7] - own[7] < 0.02


def test_one_wrong_row_among_many():
    want = np.random.default_rng(0).uniform(100, 500, (50_000, 4))
    got = want * 1.003
    assert count_outliers(got, want, 1e-2) == 0
    got[9] = 0
    assert count_outliers(got, want, 1e-2) == 4


def test_noise_with_heavy_tails_is_followed_but_a_fault_among_equal_values_is_not():
    random = np.random.default_rng(0)
    scores = np.exp(random.normal(-6, 2, 9000)).astype(np.float32)
    noisy = (scores * (1 + 0.01 * random.laplace(size=scores.size))).astype(np.float32)
    assert np.abs(noisy / scores - 1).max() > 0.08
    assert np.count_nonzero(toward(scores, noisy, 1e-2) != noisy) <= scores.size / 1000
    faulty = np.where(scores > 0.3, scores * 1.2, scores)
    assert np.abs(toward(scores, faulty, 1e-2) / scores - 1).max() < 0.06
