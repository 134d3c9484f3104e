import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import opgraft
from benchmarks.zoo import _deformable, _Detector
from opgraft.graph._rewrites import rewrite
from opgraft.testing._case import assert_close

from .common import Model, assert_left, captured, rewritten

LEVELS = [(4, 6), (3, 2), (1, 2)]


def example(levels=LEVELS, batch=2, queries=5, heads=2, channels=3, points=2):
    samples = (batch, queries, heads, len(levels), points)
    value = torch.randn(batch, sum(h * w for h, w in levels), heads, channels)
    return value, torch.rand(*samples, 2) * 1.2 - 0.1, torch.randn(samples)


def attend(value, locations, weights, levels=LEVELS, spelling=0, edit=lambda s: s, **options):
    """Each bit of `spelling` picks another way to write one step."""
    b, _, m, d = value.shape
    _, q, _, count, p, _ = locations.shape
    sizes, samples = [h * w for h, w in levels], []
    grids = locations if spelling & 1 else 2 * locations - 1
    for level, (h, w) in enumerate(levels):
        if spelling & 2:
            start = sum(sizes[:level])
            image = value.permute(0, 2, 3, 1)[..., start : start + h * w].reshape(b * m, d, h, w)
        else:
            image = value.split(sizes, 1)[level].flatten(2).transpose(1, 2).reshape(b * m, d, h, w)
        if spelling & 4:
            grid = grids.flatten(3, 4).movedim(2, 1).flatten(0, 1).split(p, -2)[level]
        else:
            grid = grids[:, :, :, level].transpose(1, 2).flatten(0, 1)
        sample = F.grid_sample(image, grid, **{"align_corners": False} | options)
        samples.append(edit(sample))
    weights = weights.transpose(1, 2)
    if spelling & 8:
        total = (weights.reshape(b * m, 1, q, count, p) * torch.stack(samples, 3)).sum((3, 4))
    else:
        total = (torch.cat(samples, -1) * weights.reshape(b * m, 1, q, count * p)).sum(-1)
    return total if spelling & 16 else total.view(b, m * d, q).transpose(1, 2).contiguous()


def outcome(function, *inputs, **options):
    return rewritten(Model(lambda _, *given: function(*given)), *(inputs or example()), **options)


SMALL = st.integers(1, 3)


@given(
    st.lists(st.tuples(SMALL, SMALL), min_size=1, max_size=3),
    st.tuples(*[SMALL] * 5),
    st.integers(0, 31),
)
def test_spellings_and_shapes(levels, sizes, spelling):
    found = outcome(lambda *x: attend(*x, levels, spelling), *example(levels, *sizes))
    assert (found.missed, found.calls["ms_deform_attn"], found.calls["grid_sampler"]) == ([], 1, 0)


def test_the_usual_spelling_leaves_no_transposes():
    found = outcome(
        attend,
        dynamic=[{0: "b"}, {0: "b", 1: "q"}, {0: "b", 1: "q"}],
        other=example(batch=3, queries=4),
    )
    assert found.done == ["3 levels of 2 points in one node"]
    assert not {"transpose", "permute", "mul", "sub"} & set(found.calls)


def test_levels_that_change_at_run_time(tmp_path):
    def from_maps(_, fine, coarse, locations, weights):
        value = torch.cat([each.flatten(2) for each in (fine, coarse)], 2).transpose(1, 2)
        return attend(
            value.unflatten(2, (2, 3)), locations, weights, [fine.shape[2:], coarse.shape[2:]]
        )

    inputs = torch.randn(2, 6, 4, 6), torch.randn(2, 6, 3, 2), *example(LEVELS[:2])[1:]
    dynamic = (({2: "h", 3: "w"}, {2: "y", 3: "x"}, None, None),)
    report = opgraft.to_onnx(Model(from_maps), inputs, tmp_path / "m.onnx", dynamic_shapes=dynamic)
    assert (report.nodes, len(report.checks)) == ({"OpgraftMSDeformAttn": 1}, 4)


def second_user(*inputs):
    kept = []
    return attend(*inputs, edit=lambda sample: kept.append(sample) or sample), kept[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda *x: attend(*x, align_corners=True), "align_corners=True"),
        (lambda *x: attend(*x, padding_mode="border"), "padding is not zeros"),
        (lambda *x: attend(*x, mode="nearest"), "not bilinear"),
        (second_user, "second user"),
        (lambda *x: attend(*x, edit=lambda sample: sample + 1), None),
    ],
)
def test_near_misses(function, reason):
    assert_left(outcome(function), reason)


def by_hand(images, grids, weights, dims=-1):
    samples = [
        F.grid_sample(*each, align_corners=False) for each in zip(images, grids, strict=True)
    ]
    return (torch.cat(samples, -1) * weights).sum(dims)


def parts(value, locations, weights):
    pieces = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in LEVELS], 2)
    images = [piece.unflatten(2, size) for piece, size in zip(pieces, LEVELS, strict=True)]
    grids = list(locations.transpose(1, 2).flatten(0, 1).unbind(2))
    return images, grids, weights.transpose(1, 2).reshape(4, 1, 5, 6)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda images, grids, w, x: (images, grids[::-1], w), "grids are not the levels"),
        (lambda images, grids, w, x: (images[::-1], grids, w), "images are not the levels"),
        (
            lambda images, grids, w, x: ([i.mT for i in images], grids, w),
            "images are not the levels",
        ),
        (
            lambda images, grids, w, x: (images, [g.mT for g in grids], w),
            "grids are not the levels",
        ),
        (lambda images, grids, w, x: (images, grids, x[2].reshape(w.shape)), "weights do not come"),
        (lambda images, grids, w, x: (images, grids, w, -2), "not over levels and points"),
        (
            lambda images, grids, w, x: (images, [grids[0][:, :, :1], *grids[1:]], w[..., 1:]),
            "grids are not the levels",
        ),
    ],
)
@pytest.mark.slow
def test_axes_that_are_mixed_up(change, reason):
    assert outcome(lambda *x: by_hand(*parts(*x))).calls["ms_deform_attn"] == 1
    assert_left(outcome(lambda *x: by_hand(*change(*parts(*x), x))), reason)


@pytest.mark.parametrize("family", ["deformable_detr", "grounding_dino", "rt_detr", "rt_detr_v2"])
def test_hugging_face(family):
    source = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")

    def call(value, locations, weights):
        if family == "rt_detr_v2":
            flat = locations.flatten(3, 4), weights.flatten(3)
            return source.multi_scale_deformable_attention_v2(value, LEVELS, *flat, [2, 2, 2])
        return source.MultiScaleDeformableAttention()(
            value, None, LEVELS, None, locations, weights, 64
        )

    assert outcome(call).done == ["3 levels of 2 points in one node"]


def test_float64_is_a_near_miss():
    assert_left(outcome(attend, *(each.double() for each in example())), "float64")


def test_a_sum_over_everything_is_not_attention():
    def total(value, locations, weights):
        image = value.permute(0, 2, 3, 1).reshape(1, 3, 4, 6)
        return by_hand([image], [locations.view(1, 5, 1, 2)], weights.view(1, 1, 5, 1), None)

    found = outcome(total, *example(LEVELS[:1], batch=1, heads=1, points=1))
    assert_left(found, "not over levels and points")


def test_a_16_bit_grid_keeps_its_precision():
    """Near the middle, float16 resolves a grid far better than a location from 0 to 1."""
    levels = [(1, 2000)]
    value, grid, weights = (each.half() for each in example(levels))
    grid = (grid - 0.5) / 50
    model = Model(lambda _, *x: attend(*x, levels, spelling=1))
    program = captured(model, value, grid, weights)
    assert len(rewrite(program)[0]) == 1
    exact = model(value.double(), grid.double(), weights.double())
    assert_close(program.module()(value, grid, weights), exact)


POINTS = [3, 6, 3]


def ragged_example(points=POINTS, **sizes):
    value, locations, weights = example(LEVELS[: len(points)], points=sum(points), **sizes)
    return value, locations[:, :, :, 0].contiguous(), weights[:, :, :, 0].contiguous()


def ragged(value, locations, weights, points=POINTS, cut=None, join=list, dims=-1):
    levels = LEVELS[: len(points)]
    pieces = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in levels], 2)
    grid = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    samples = [
        F.grid_sample(piece.unflatten(2, size), part, align_corners=False)
        for piece, size, part in zip(
            pieces, levels, cut(grid) if cut else grid.split(points, 2), strict=True
        )
    ]
    return (torch.cat(join(samples), 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(dims)


@given(st.lists(SMALL, min_size=2, max_size=3), st.tuples(*[SMALL] * 4))
def test_any_points_on_each_level(points, sizes):
    sizes = dict(zip(["batch", "queries", "heads", "channels"], sizes, strict=True))
    found = outcome(lambda *x: ragged(*x, points), *ragged_example(points, **sizes))
    node = "ms_deform_attn_ragged" if len(set(points)) > 1 else "ms_deform_attn"
    assert (found.missed, found.calls[node], found.calls["grid_sampler"]) == ([], 1, 0)


def slices(*bounds):
    return lambda grid: [grid[:, :, first:last] for first, last in bounds]


def test_listed_points_as_slices_with_dynamic_sizes():
    found = outcome(
        lambda *x: ragged(*x, cut=slices((0, 3), (3, 9), (-3, None))),
        *ragged_example(),
        dynamic=[{0: "b"}, {0: "b", 1: "q"}, {0: "b", 1: "q"}],
        other=ragged_example(batch=3, queries=4),
    )
    assert found.done == ["3 levels of [3, 6, 3] points in one node"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cut": slices((9, 12), (3, 9), (0, 3))}, "grids are not the levels"),
        ({"cut": slices((0, 3), (2, 8), (9, 12))}, "grids are not the levels"),
        ({"cut": lambda g: [g[:, :, :6:2], *g.split(POINTS, 2)[1:]]}, "grids are not the levels"),
        (
            {"cut": lambda g: [*g.split(POINTS, 2)[:2], g.sin()[:, :, 9:]]},
            "grids are not the levels",
        ),
        ({"join": lambda samples: samples[::-1]}, "grids are not the levels"),
        (
            {"join": lambda samples: samples[::-1], "cut": slices((9, 12), (3, 9), (0, 3))},
            "images are not the levels",
        ),
        ({"dims": -2}, "not over levels and points"),
    ],
)
def test_near_misses_with_listed_points(options, reason):
    assert_left(outcome(lambda *x: ragged(*x, **options), *ragged_example()), reason)


def test_listed_points_with_weights_in_another_order():
    def mixed(value, locations, weights):
        return ragged(value, locations, weights.mT.reshape(weights.shape))

    value, locations, weights = ragged_example()
    # The copy is itself a [B, Q, heads, K] tensor, so the node has to start from it.
    assert outcome(mixed, value, locations, weights).calls["ms_deform_attn_ragged"] == 1
    assert_left(outcome(ragged, value, locations, weights[..., :1]), "weights do not come")


def test_a_level_without_points_is_a_near_miss():
    found = outcome(lambda *x: ragged(*x, [2, 0, 1]), *ragged_example([2, 0, 1]))
    assert_left(found, "samples are empty")


def test_different_points_that_are_dynamic_are_a_near_miss():
    found = outcome(
        lambda *x: ragged(*x, cut=lambda grid: grid.split([3, 6, grid.shape[2] - 9], 2)),
        *ragged_example(),
        dynamic=[None, *[{3: torch.export.Dim("k", min=11, max=20)}] * 2],
    )
    assert_left(found, "not static")


def test_too_many_levels_to_list_are_a_near_miss():
    points = [2] + [1] * 16

    def many(value, locations, weights):
        images = value.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, (17, 1, 2)).unbind(2)
        grids = locations.transpose(1, 2).flatten(0, 1).split(points, 2)
        return by_hand(images, grids, weights.transpose(1, 2).flatten(0, 1)[:, None])

    inputs = torch.randn(1, 34, 2, 3), torch.rand(1, 5, 2, 18, 2), torch.randn(1, 5, 2, 18)
    assert_left(outcome(many, *inputs), "over 16 levels")


@pytest.mark.parametrize("family", ["d_fine", "rt_detr_v2"])
def test_hugging_face_with_listed_points(family):
    source = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")

    def call(value, *samples):
        return source.multi_scale_deformable_attention_v2(value, LEVELS, *samples, POINTS)

    found = outcome(call, *ragged_example())
    assert found.done == ["3 levels of [3, 6, 3] points in one node"]
    assert not {"transpose", "permute", "mul", "sub"} & set(found.calls)


def d_fine(transformers, sizes):
    backbone = transformers.HGNetV2Config(
        stem_channels=[3, 8, 8],
        stage_in_channels=[8, 8, 8, 16],
        stage_mid_channels=[8] * 4,
        stage_out_channels=[8, 8, 16, 16],
        hidden_sizes=[8, 8, 16, 16],
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        out_indices=[2, 3, 4],
    )
    config = transformers.DFineConfig(backbone_config=backbone, decoder_n_points=POINTS, **sizes)
    return transformers.DFineForObjectDetection(config)


def rt_detr_v2(transformers, sizes):
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrV2Config(backbone_config=backbone, **sizes)
    return transformers.RTDetrV2ForObjectDetection(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "node"), [(d_fine, "OpgraftMSDeformAttnRagged"), (rt_detr_v2, "OpgraftMSDeformAttn")]
)
def test_a_whole_detector(build, node, tmp_path):
    sizes = dict.fromkeys(
        ["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32
    )
    sizes |= {"encoder_in_channels": [8, 16, 16], "decoder_in_channels": [32] * 3}
    sizes |= {"decoder_layers": 2, "num_queries": 5}
    detector = build(pytest.importorskip("transformers"), sizes)
    for layer in detector.modules():  # as it comes, the signal fades or a head is constant
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, a=1)
    model = _Detector(_deformable(detector)).eval()
    report = opgraft.to_onnx(model, (torch.randn(1, 3, 64, 96),), tmp_path / "m.onnx")
    assert report.nodes[node] == 2
    assert [check.kernels for check in report.checks] == ["none", "all"]
    assert "GridSample" not in {each.op_type for each in onnx.load(tmp_path / "m.onnx").graph.node}
