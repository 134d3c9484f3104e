"""The detection operators' public functions, beside torchvision and Shapely."""

import math

import numpy as np
import pytest
import torch
import torchvision

import opgraft
from opgraft import nn, ops
from opgraft._core.native import library
from opgraft._operators.deform_conv2d import function as deformable
from opgraft.testing import _backends as backends
from opgraft.testing import _gpu as gpu
from opgraft.testing._case import Case, assert_close

from ..support.models import Detector, scene
from .cases import box_iou_rotated, find, ms_deform_attn, nms


@pytest.mark.parametrize("offsets", ["random", "zero"])
@pytest.mark.parametrize("last", [False, True])
def test_deform_conv2d_and_its_gradients_are_torchvisions(offsets, last, device, monkeypatch):
    """Zero offsets, as in a fresh module, put every sample where the derivative jumps."""
    monkeypatch.setattr(deformable, "_COLUMN_BYTES", 12_000)  # two images at a time
    settings = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3), "groups": 3}
    theirs, ours = (
        kind(6, 9, (3, 2), **settings).to(device)
        for kind in (torchvision.ops.DeformConv2d, nn.DeformConv2d)
    )
    ours.load_state_dict(theirs.state_dict())
    x, offset, mask = (
        torch.randn(5, 6, 7, 9),
        2 * torch.randn(5, 24, 4, 10),
        torch.rand(5, 12, 4, 10),
    )
    x = x.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
    inputs = [t.to(device).requires_grad_() for t in (x, offset * (offsets == "random"), mask)]
    got, want = ours(*inputs), theirs(*inputs)
    assert got.is_contiguous(memory_format=torch.channels_last) == last
    grad = torch.randn_like(want)
    results = [
        [y, *torch.autograd.grad(y, [*inputs, *m.parameters()], grad)]
        for y, m in ((got, ours), (want, theirs))
    ]
    for each, reference in zip(*results, strict=True):
        assert_close(each, reference)


@pytest.mark.parametrize("count", [0, 1, 3000])
def test_nms_is_torchvisions(count, device):
    boxes = torch.rand(count, 4, device=device).mul(100).cumsum(1).requires_grad_()
    scores, labels = (
        torch.randperm(count, device=device).float(),
        torch.randint(7, (count,), device=device),
    )
    assert torch.equal(ops.nms(boxes, scores, 0.45), torchvision.ops.nms(boxes, scores, 0.45))
    expected = torchvision.ops.boxes._batched_nms_vanilla(boxes, scores, labels, 0.45)
    for idxs in (labels, labels.float(), labels.byte(), labels << 40):
        assert torch.equal(ops.batched_nms(boxes, scores, idxs, 0.45), expected)
    indices, kept = ops.nms_padded(boxes, scores, 0.45, 20, labels=labels)
    assert kept.shape == ()
    assert indices.tolist() == [*expected.tolist(), *[-1] * 20][:20]


def test_nms_of_many_boxes_needs_little_memory(device):
    """Each of 150,000 boxes has a twin. A bit for every pair would take 11 GB."""
    if device == "cuda":
        gpu.need_real_gpu("300,000 boxes in good time")
    corners = torch.cartesian_prod(
        *[torch.arange(n, device=device) * 2.0 for n in (300, 500)]
    ).repeat(2, 1)
    boxes, scores = torch.cat([corners, corners + 1], 1), torch.zeros(300_000, device=device)
    kept = ops.batched_nms(boxes, scores, corners[:, 0], 0.5)
    assert torch.equal(kept, torch.arange(150_000, device=device))
    for name, width in (("nms_padded", 4), ("nms_rotated_padded", 5)):
        specs = [("float32", (1, 2**20, width)), ("float32", (1, 2**20)), None]
        plans = [library().ops[name].plan(specs, [0.5, 0, -1], cuda) for cuda in (False, True)]
        assert all(plan.workspace < 128 * 2**20 for plan in plans)


def test_nms_rotated(device):
    boxes, scores, labels = (
        box_iou_rotated.boxes(80).float(),
        torch.rand(80),
        torch.randint(2, (80,)),
    )
    indices, count = nms.reference(boxes[None].double(), scores[None], labels[None], 0.2, 0, -1)
    expected, mirrored = indices[0, :count], boxes * torch.tensor([1, 1, 1, 1, -1])
    for given, clockwise in ((boxes, True), (mirrored, False)):
        found, kept = ops.nms_rotated(
            given.to(device), scores.to(device), 0.2, labels.to(device), clockwise
        )
        assert kept.tolist() == expected.tolist()
        assert torch.equal(found.cpu(), torch.cat([given, scores[:, None]], 1)[expected])
    assert [each.shape for each in ops.nms_rotated(boxes[:0], scores[:0], 0.2)] == [(0, 6), (0,)]


RUNS = [
    pytest.param(backends.pytorch, id="cpu"),
    pytest.param(lambda *call: backends.onnxruntime(*call, how="body"), id="body"),
    pytest.param(backends.direct, id="cuda", marks=pytest.mark.gpu),
]


def clipped_area(first, second):
    """Without snapping, Shapely can lose a whole face where edges all but coincide."""
    shapely = box_iou_rotated.need_shapely()
    return shapely.area(shapely.intersection(first, second, grid_size=1e-9))


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("nudge", [0, 1e-7, 1e-5, 1e-3])
def test_rotated_boxes_that_nearly_coincide(run, nudge):
    first = box_iou_rotated.boxes(600, 2000).float()
    second = first + nudge * torch.randn(600, 5)
    second[200:, 4] += math.pi / 2 * torch.randint(4, (400,))
    along = torch.stack([first[:, 4].cos(), first[:, 4].sin()], 1) * first[:, 2:3]
    second[100:300, :2] += (along * torch.randint(3, (600, 1)) / 2)[100:300]
    case = Case(
        box_iou_rotated.op,
        "near",
        lambda: [first, second],
        box_iou_rotated.op.defaults | {"aligned": 1},
    )
    got = run(case, case.make())[0].cpu()[:, 0]
    shapes = [box_iou_rotated.polygons(each.double()) for each in (first, second)]
    common = clipped_area(*shapes)
    sizes = sum(each[:, 2:4].double().prod(1).numpy() for each in (first, second))
    assert np.abs(got.numpy() - common / (sizes - common)).max() < 1e-5
    assert 0 <= got.min() <= got.max() <= 1


@pytest.mark.parametrize("run", RUNS[1:])
@pytest.mark.parametrize(
    "level",
    [(9, 9, 35), (3, 2, 36), (-3, -2, 35), (3, 2, -1), (2**40, 2**40, 0), (2**32, 2**32, 35)],
)
def test_a_level_outside_the_value_raises_on_cpu_and_is_skipped_elsewhere(run, level):
    inputs = [
        t.float() if t.is_floating_point() else t
        for t in ms_deform_attn.inputs(ms_deform_attn.LEVELS)
    ]
    inputs[1][1], inputs[2][1] = torch.tensor([0, 0]), 0
    expected = ms_deform_attn.reference(*inputs)
    inputs[1][1], inputs[2][1] = torch.tensor(level[:2]), level[2]
    with pytest.raises(IndexError, match="level 1 to lie inside the value's length of 41"):
        ops.ms_deform_attn(*inputs)
    assert_close(run(Case(ms_deform_attn.op, "outside", lambda: inputs, {}), inputs)[0], expected)


def attention(index, tensor):
    inputs = find("ms_deform_attn", "small").inputs(
        ["float32", "int64", "int32", "float32", "float16"]
    )
    return lambda: ops.ms_deform_attn(*inputs[:index], tensor, *inputs[index + 1 :])


X, BOXES = torch.ones(1, 4, 3, 3), torch.ones(3, 5)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (
            attention(0, torch.ones(2, 15, 2, 3)),
            ValueError,
            "add up to the value's length of 15, got 14",
        ),
        (
            lambda: ops.ms_deform_attn(*ms_deform_attn.five_points(), points=5),
            TypeError,
            "points to be a list of ints, got 5",
        ),
        (
            attention(1, torch.ones(2, 2)),
            TypeError,
            "spatial_shapes to be int32 or int64, got float32",
        ),
        (
            attention(2, torch.ones(2)),
            TypeError,
            "level_start_index to be int64 like spatial_shapes",
        ),
        (
            lambda: ops.deform_conv2d(X[0], X, X),
            ValueError,
            r"input to have 4 axes, got \[4, 3, 3\]",
        ),
        (lambda: ops.deform_conv2d(X, X, X), ValueError, r"offset of shape .* = \[1, 18, 1, 1\]"),
        (lambda: ops.deform_conv2d(X, X, X[:, :3]), ValueError, "weight of shape"),
        (
            lambda: ops.nms(BOXES, X, 0.5),
            ValueError,
            r"nms: expected boxes of shape \[N, 4\], got \[3, 5\]",
        ),
        (lambda: ops.nms_padded(X, X, 0.5, 1), ValueError, r"\[N, 4 or 5\]"),
        (lambda: ops.nms_rotated(BOXES, BOXES[0], 0.5), ValueError, "scores of shape"),
        (
            lambda: ops.nms_rotated(BOXES, BOXES[:, 0], math.nan),
            ValueError,
            "iou_threshold to be at least 0",
        ),
        (
            lambda: ops.nms_padded(BOXES, BOXES[:, 0], 0.5, -2),
            ValueError,
            "max_output to be at least -1",
        ),
        (lambda: ops.box_iou_rotated(BOXES, BOXES, "giou"), ValueError, "'iou' or 'iof'"),
    ],
)
def test_bad_arguments(function, error, message):
    with pytest.raises(error, match=message):
        function()


@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.more
def test_compile(dynamic, device):
    if device == "cuda" and not dynamic:
        gpu.need_real_gpu("Inductor's kernels")
    torch.compiler.reset()
    model, x = Detector(trimmed=True).to(device), scene().to(device).requires_grad_()
    compiled = torch.compile(
        model, fullgraph=True, dynamic=dynamic, backend="aot_eager" if dynamic else "inductor"
    )
    results = [function(x) for function in (compiled, model)]
    grads = [torch.autograd.grad(each[0].square().sum(), x) for each in results]
    for got, want in zip([*results[0], *grads[0]], [*results[1], *grads[1]], strict=True):
        assert_close(got, want, 1e-4)


def test_autocast(device):
    model, x = Detector().to(device), scene().to(device)
    with torch.autocast(device, torch.bfloat16):
        features = model(x)[0]
    assert features.dtype == torch.bfloat16
    assert_close(features, model(x)[0], 5e-2)
    features.float().sum().backward()
    assert model.conv.weight.grad.dtype == torch.float32


DYNAMIC = ({0: "batch", 2: "height", 3: "width"},)


@pytest.mark.parametrize(
    "precision", ["fp16", *(pytest.param(p, marks=pytest.mark.slow) for p in (None, "bf16"))]
)
@pytest.mark.more
def test_export_and_build(precision, tmp_path):
    path = tmp_path / "m.onnx"
    report = opgraft.to_onnx(Detector(), scene(), path, dynamic_shapes=DYNAMIC, precision=precision)
    assert (len(report.nodes), len(report.checks)) == (5, 4)
    shapes = {"x": [(1, 8, 4, 4), (2, 8, 6, 5), (3, 8, 9, 9)]}
    assert opgraft.build_engine(
        path, tmp_path / "m.engine", shapes=shapes, backend="tensorrt_rtx"
    ).size


@pytest.mark.slow
def test_a_size_that_depends_on_data_exports_and_is_refused_by_name_on_rtx(tmp_path):
    report = opgraft.to_onnx(
        Detector(trimmed=True), scene(), tmp_path / "m.onnx", dynamic_shapes=DYNAMIC
    )
    assert report.nodes["OpgraftNms"] == 2
    shapes = {"x": [scene().shape] * 3}
    with pytest.raises(opgraft.InputError, match=r"cannot build node \S+ \(NonZero\).*--detector"):
        opgraft.build_engine(
            report.path, tmp_path / "m.engine", shapes=shapes, backend="tensorrt_rtx"
        )
