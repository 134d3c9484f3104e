"""Each rule's pattern, with one operation inserted or changed, still computes what it did.

A pattern is captured with a batch of 1 if it can be, and is compared at other sizes and scales.
"""

import os
import random
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from benchmarks import plain, zoo
from opgraft import ops
from opgraft._matching.fx import fx_rules, rewrite
from opgraft._matching.fx.nodes import is_tensor, value

from .common import Model, captured
from .mutations import copy_of, mutant, run

pytestmark = pytest.mark.more

MUTANTS = int(os.environ.get("OPGRAFT_MUTANTS", 20))  # of each pattern
# Batch, height, width and scale.
SIZES = [(1, 3, 4, 1.0), (3, 4, 2, 1.0), (2, 1, 5, 30.0), (2, 2, 3, 0.01)]
IMAGE = {0: "n", 2: "h", 3: "w"}
CLIP = {0: "n", 3: "h", 4: "w"}


@dataclass
class Pattern:
    rule: str
    function: Callable
    inputs: Callable  # from the batch, height, width and scale
    dynamic: list
    batch: int = 1  # of the example
    places: int = 1


def parts():
    vectors = {name: 0.5 + torch.rand(4, 1, 1) for name in ("mean", "std", "gain", "shift")}
    return vectors | {
        "conv": nn.Conv2d(4, 4, 3, padding=1),
        "transposed": nn.ConvTranspose2d(4, 4, 2, groups=2),
        "norm": nn.BatchNorm2d(4),
        "row_norm": nn.BatchNorm1d(4),
        "taps": torch.randn(4, 1, 1, 3, 4),
        "deform": torchvision.ops.DeformConv2d(4, 4, 3, padding=1),
    }


def images(*channels):
    return lambda n, h, w, scale: [scale * torch.randn(n, each, h, w) for each in channels]


def spelled_norm(m, x):
    return torch.addcmul(m.shift, (x - m.mean) / m.std, m.gain)


def assigned(m, x, score):
    y = m.conv(x)
    y[(score > 0).repeat(1, 4, 1, 1)] = 0
    return y


def clips(n, h, w, scale):
    return [scale * torch.randn(n, 4, 8, h, w)]


def shift_by_assignment(_, x):
    out = torch.zeros_like(x)
    out[:, :-1, :2], out[:, 1:, 2:4], out[:, :, 4:] = x[:, 1:, :2], x[:, :-1, 2:4], x[:, :, 4:]
    return out


def shift_by_concatenation(_, x):
    ahead, behind, still = x.split([2, 2, 4], 2)
    ahead = torch.cat([ahead[:, 1:], torch.zeros_like(ahead[:, :1])], 1)
    return torch.cat([ahead, F.pad(behind, [0, 0, 0, 0, 0, 0, 1, -1]), still], 2)


def offset_clips(n, h, w, scale):
    return [scale * torch.randn(shape) for shape in [(n, 4, 4, h * w), (n, 2), (n, 4, 2)]]


def interlace(shift):
    def blend(_, x, offset, gate):
        whole = offset.floor()
        fraction = (offset - whole).repeat_interleave(2, 1)[:, None, :, None]
        near, far = shift(x, whole.long()), shift(x, whole.long() + 1)
        return ((1 - fraction) * near + fraction * far) * gate.repeat_interleave(2, 2)[..., None]

    return Pattern("interlace", blend, offset_clips, [{0: "n", 3: "p"}, {0: "n"}, {0: "n"}])


def detections(n, h, w, scale):
    corners = torch.rand(4 * n * h * w, 2)
    boxes = torch.cat([corners, corners + torch.rand_like(corners)], 1)
    return [scale * boxes, scale * torch.randn(len(boxes))]


def resized_table(m, x):
    table = F.interpolate(m.conv.weight, (2, 2), mode="bicubic", antialias=True)
    return x.mean((2, 3), keepdim=True) * table[0]


def rows(n, h, w, scale):
    return [scale * torch.randn(n * h * w, 4), torch.randint(-1, 2, (n * h * w, 3)).int()]


def normed_rows(m, x, table):
    return m.row_norm(ops.sparse_conv3d(x, table, m.taps)).relu()


def two_heads(_, fine, coarse):
    boxes = fine.new_tensor([[0, 0, 0, 3, 2], [0, 1, 0, 9, 8]])
    first, second = (
        ops.pyramid_roi_align([fine, coarse], boxes + move, 2, [1, 0.5], finest_scale=3)
        for move in (0, fine.new_tensor([0, 1, 1, 1, 1]))
    )
    return first - second


PATTERNS = {
    "two heads": Pattern("shared pyramid", two_heads, images(4, 4), [IMAGE] * 2, places=2),
    "sparse norm": Pattern("sparse norm", normed_rows, rows, [{0: "n"}] * 2),
    "batch norm": Pattern("norm", lambda m, x: m.norm(m.transposed(x)), images(4), [IMAGE]),
    "spelled norm": Pattern("norm", lambda m, x: spelled_norm(m, m.conv(x)), images(4), [IMAGE]),
    "fused norm": Pattern(
        "norm",
        lambda m, x, y: F.hardtanh(m.shift - x * m.gain + y, 0, 6),
        images(4, 4),
        [IMAGE] * 2,
    ),
    "product with a mask": Pattern(
        "masked convolution",
        lambda m, x, s: m.conv(x) * ((s > -1).float() * (1 - (s > 1).float())),
        images(4, 1),
        [IMAGE] * 2,
    ),
    "selection by a mask": Pattern(
        "masked convolution",
        lambda m, x, s: torch.where(~(s > 0).expand_as(x), 0, m.conv(x)),
        images(4, 1),
        [IMAGE] * 2,
    ),
    "assignment by a mask": Pattern("masked convolution", assigned, images(4, 1), [IMAGE] * 2),
    "shift by assignment": Pattern("temporal shift", shift_by_assignment, clips, [CLIP]),
    "shift by concatenation": Pattern("temporal shift", shift_by_concatenation, clips, [CLIP]),
    "interlace of gathers": interlace(plain.tin_shift),
    "interlace of our shifts": interlace(ops.tin_shift),
    "resized table": Pattern("constant resize", resized_table, images(4), [IMAGE]),
    "deformable convolution": Pattern(
        "torchvision", lambda m, *x: m.deform(*x), images(4, 18, 9), [IMAGE] * 3
    ),
    "suppression": Pattern(
        "torchvision", lambda _, *x: torchvision.ops.nms(*x, 0.3), detections, [{0: "n"}] * 2
    ),
}


def test_every_rule_has_a_pattern():
    assert {pattern.rule for pattern in PATTERNS.values()} == {rule.name for rule in fx_rules()}


def result_of(program, inputs):
    """None if a mutant cannot take these inputs."""
    try:
        return run(program, inputs)[0]
    except (RuntimeError, IndexError, ValueError):
        return None


def assert_equivalent(changed, original, pattern, description):
    """Where the original is not finite, a rewrite may be: a masked NaN becomes 0."""
    for sizes in SIZES:
        inputs = pattern.inputs(*sizes)
        if (want := result_of(original, inputs)) is None:
            continue
        (got,) = run(changed, inputs)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), description
        got, want = got[want.isfinite()].double(), want[want.isfinite()].double()
        assert (got - want).norm() <= 1e-4 * want.norm(), f"{description}, at {sizes}"


@pytest.mark.parametrize("name", PATTERNS)
def test_mutants(name):
    pattern, generator = PATTERNS[name], random.Random(name)
    model = zoo.randomise(Model(pattern.function, **parts())).eval()
    inputs = pattern.inputs(pattern.batch, 3, 4, 1.0)
    program = captured(model, *inputs, dynamic=pattern.dynamic)
    shapes = value(next(filter(is_tensor, program.graph.nodes))).fake_mode.shape_env
    guards = len(shapes.guards)

    changed = copy_of(program)
    done, missed = rewrite(changed)
    assert ([each.rule for each in done], missed) == ([pattern.rule] * pattern.places, [])
    for each in (pattern.inputs(*sizes) for sizes in SIZES):
        torch.testing.assert_close(result_of(program, each), model(*each))
    assert_equivalent(changed, program, pattern, "the pattern itself")

    for _ in range(MUTANTS):
        original, description = mutant(program, generator)
        while result_of(original, inputs) is None:
            original, description = mutant(program, generator)
        changed = copy_of(original)
        done, missed = rewrite(changed)
        assert not [each for each in missed if "could not handle" in each.detail], description
        assert len(shapes.guards) == guards, description
        if done:
            assert_equivalent(changed, original, pattern, description)
