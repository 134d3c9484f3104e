"""Models at the edges of the rules export, and pass the check, as they do with no rewrites."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import opgraft
from benchmarks.zoo import randomise

from .attention import attend, example
from .common import Model, detections

X = torch.randn(3, 4, 5, 6)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def export(function, inputs, path, dtype=torch.float32, **options):
    parts = {
        "conv": nn.Conv2d(4, 4, 1),
        "even": nn.Conv2d(4, 4, (2, 4), padding="same", dilation=(3, 1)),
        "whole": nn.Conv2d(4, 4, (5, 6)),
        "norm": nn.BatchNorm2d(4),
        "scale": 1 + torch.rand(4, 1, 1),
    }
    model = randomise(Model(function, **parts))
    model.gain = nn.Parameter(torch.tensor(1.0))
    inputs = tuple(each.to(dtype) for each in inputs)
    report = opgraft.to_onnx(model.to(dtype), inputs, path / "m.onnx", **options)
    assert not [each for each in report.near_misses if "could not handle" in each.detail]
    return [each.rule for each in report.rewrites]


def test_one_pixel_times_a_parameter_of_one(tmp_path):
    assert export(lambda m, x: m.whole(x) * m.gain, [X], tmp_path) == []


def test_a_huge_mean_is_as_accurate_as_without_rewrites(tmp_path):
    def standardise(m, x):
        return (x - 5.4e6 * m.scale.sign()) / (10 * m.scale)

    assert export(standardise, [5.4e6 + 10 * X], tmp_path, tolerance=1e-6) == []


def kept(x):
    return x[x[:, 0, 0, 0] > x[:, 0, 0, 0].min()]


def masked(m, x):
    return m.conv(x) * (x[:, :1] > 0)


def before(function):
    """An empty output would show the check nothing."""
    return lambda m, x: torch.cat([function(m, x[:0]), x])


def assigned(m, x):
    y = m.even(x)
    y[(x[:, :1] > 0).repeat(1, 4, 1, 1)] = 0
    return y


def attend_to_some(_, value, locations, weights):
    keep = weights[0, :, 0, 0, 0] > weights[0, :, 0, 0, 0].min()
    (index,) = keep.nonzero(as_tuple=True)
    return attend(value, locations[:, index], weights[:, index], spelling=16)


def suppress_some(_, boxes, scores):
    (index,) = (scores > 0.5).nonzero(as_tuple=True)
    return torchvision.ops.nms(boxes[index], scores[index], 0.5)


MASKED = ["masked convolution"]
CASES = {
    "a norm of a data-dependent size": (lambda m, x: kept(x) * m.scale + m.scale, [X], []),
    "a fused one": (lambda m, x: F.relu(kept(x) * m.scale + m.scale), [X], ["norm"]),
    "a norm of a vector": (
        lambda m, x: F.relu(x * m.scale[:, 0, 0] + 1 + m.scale[:, 0, 0]),
        [torch.randn(4)],
        [],
    ),
    "a norm of rank 7": (
        lambda m, x: x * m.scale[..., None, None, None] + m.scale[..., None, None, None],
        [X[..., None, None, None]],
        ["norm"],
    ),
    "an empty norm": (before(lambda m, x: F.relu(x * m.scale + m.scale)), [X], []),
    "an unbatched convolution": (lambda m, x: m.conv(x) * m.scale + m.scale, [X[0]], ["norm"]),
    "string padding": (assigned, [X], MASKED),
    "an empty masked convolution": (before(masked), [X], MASKED),
    "a mask of a data-dependent size": (lambda m, x: masked(m, kept(x)), [X], MASKED),
    "a data-dependent number of queries": (attend_to_some, example(), ["deformable attention"]),
    "a data-dependent number of boxes": (suppress_some, detections()[:2], ["torchvision"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_odd_shapes(case, tmp_path):
    function, inputs, rules = CASES[case]
    assert export(function, inputs, tmp_path) == rules


@pytest.mark.slow
def test_float64(tmp_path):
    def norm(m, x):
        return x * m.scale + m.scale + x

    assert export(norm, [X], tmp_path, torch.float64) == []


@pytest.mark.slow
def test_a_fold_that_would_overflow_only_in_fp16(tmp_path):
    def amplify(m, x):
        return F.dropout(m.conv(x), training=False) * (1e6 * m.scale) + m.scale

    assert export(amplify, [X], tmp_path, precision="fp16") == []
