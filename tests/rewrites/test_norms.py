import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import opgraft

from .common import Model, assert_left, rewritten

FOLDED = ["folded into the layer before"]
X = torch.randn(2, 4, 5, 6)


def by_hand(function):
    def make(size):
        state = {
            name: torch.ones(size) for name in ("weight", "bias", "running_mean", "running_var")
        }
        return Model(
            lambda m, x: function(x, m.weight, m.bias, m.running_mean, m.running_var), **state
        )

    return make


def column(*vectors):
    return [vector[:, None, None] for vector in vectors]


def textbook(x, *state):
    weight, bias, mean, var = column(*state)
    return bias + weight * ((x - mean) / torch.sqrt(var + 1e-3))


def in_place(x, *state):
    weight, bias, mean, var = column(*state)
    return x.sub_(mean).mul_(weight * var.rsqrt()).to(x.dtype).add_(bias, alpha=2)


SPELLINGS = {
    "BatchNorm2d": nn.BatchNorm2d,
    "no affine": lambda size: nn.BatchNorm2d(size, eps=0.5, affine=False),
    "SyncBatchNorm": nn.SyncBatchNorm,
    "torchvision": torchvision.ops.FrozenBatchNorm2d,
    "Hugging Face": DetrFrozenBatchNorm2d,
    "aten": by_hand(
        lambda x, *state: torch.ops.aten._native_batch_norm_legit_no_training(x, *state, 0.1, 1e-3)[
            0
        ]
    ),
    "textbook": by_hand(textbook),
    "in place": by_hand(in_place),
    "addcmul": by_hand(lambda x, w, b, *_: torch.addcmul(*column(b), x, *column(w))),
    "addcmul of a difference": by_hand(
        lambda x, w, b, mean, _: torch.addcmul(*column(b, w), x - column(mean)[0], value=-2)
    ),
    "addcdiv": by_hand(lambda x, w, b, *_: torch.addcdiv(*column(b), x, *column(w), value=3)),
    "rsub": by_hand(lambda x, w, *_: torch.rsub(x * column(w)[0], *column(w), alpha=2)),
    "subtracted": by_hand(lambda x, w, b, *_: column(b)[0] - x * column(w)[0]),
}


def is_gone(outcome):
    return not any(
        name and ("batch_norm" in name or name in ("mul", "div")) for name in outcome.calls
    )


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_folds(spelling):
    outcome = rewritten(
        nn.Sequential(nn.Conv2d(4, 6, 3, bias=False), SPELLINGS[spelling](6), nn.ReLU(True)), X
    )
    assert (outcome.done, outcome.modules) == (FOLDED, ["1"])
    assert is_gone(outcome)


@given(
    st.sampled_from(list(SPELLINGS)),
    st.booleans(),
    st.booleans(),
    *[st.integers(1, 3)] * 3,
    st.integers(2, 3),
)
def test_any_convolution(spelling, transposed, bias, groups, inputs, stride, outputs):
    kind = nn.ConvTranspose2d if transposed else nn.Conv2d
    layer = kind(groups * inputs, groups * outputs, (2, 3), stride, 1, groups=groups, bias=bias)
    model = nn.Sequential(layer, SPELLINGS[spelling](groups * outputs))
    assert rewritten(model, torch.randn(2, groups * inputs, 5, 6)).done == FOLDED


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 4)),
        (nn.Conv1d(4, 6, 2, padding="same"), nn.BatchNorm1d(6), (3, 4, 6)),
        (nn.Conv3d(4, 6, 1), nn.BatchNorm3d(6), (2, 4, 2, 3, 6)),
        (nn.Linear(4, 6), by_hand(lambda x, w, b, *_: x * w + b)(6), (2, 6, 4)),
        (nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, 1)), nn.BatchNorm2d(6), X.shape),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_other_layers(layer, norm, shape):
    assert rewritten(nn.Sequential(layer, norm), torch.randn(shape)).done == FOLDED


def overflowing():
    conv = nn.Conv2d(4, 4, 1).half()
    nn.init.constant_(conv.weight, 6e4)
    return nn.Sequential(
        conv, by_hand(lambda x, w, b, *_: x * column(w + 1)[0] + column(b)[0])(4).half()
    )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x: m.norm(y := m.conv(x)) * y, "the layer's output has a second user"),
        (lambda m, x: m.norm(m.conv(x)) * m.conv(x.flip(2)), "weights are shared"),
        (
            lambda m, x: m.norm(F.conv2d(x, x[:, :, :2, :1].reshape(4, 4, 1, 1))),
            "weights are not constant",
        ),
        (lambda m, x: m.norm(m.linear(x)), "another axis"),
        (lambda m, x: F.batch_norm(m.conv(x), None, None, training=True), "as in training"),
        (lambda m, x: F.batch_norm(m.conv(x), x[0, :, 0, 0], m.norm.running_var), "not constant"),
        (
            lambda m, x: ((y := m.conv(x) * m.scale) + m.scale, y),
            "intermediate result has a second user",
        ),
        (lambda m, x: m.conv(x) * m.scale, None),
        (lambda m, x: m.conv(x) * m.plane + m.plane, "not provably 0 or 1"),
        (lambda m, x: m.scale / m.conv(x).exp() + m.scale, None),
        (lambda m, x: torch.addcmul(m.scale, m.conv(x), x), None),
        (lambda m, x: torch.addcmul(y := m.conv(x), y, m.scale) + m.scale, None),
        (lambda m, x: torch.addcdiv(m.scale, m.scale, m.conv(x).exp()), None),
        (lambda m, x: (m.conv(x) * m.scale).half().float() + m.scale, None),
        (lambda m, x: m.ours(m.conv(x)), None),
    ],
)
def test_near_misses(function, reason):
    parts = {
        "conv": nn.Conv2d(4, 4, 1),
        "linear": nn.Linear(6, 6),
        "norm": nn.BatchNorm2d(4),
        "ours": opgraft.nn.BatchNorm(4),
    }
    assert_left(
        rewritten(Model(function, scale=torch.randn(4, 1, 1), plane=torch.randn(5, 6), **parts), X),
        reason,
    )


def test_a_fold_that_would_overflow():
    assert_left(rewritten(overflowing(), (X / 1e3).half()), "would not be finite")


@pytest.mark.parametrize(
    ("function", "node", "what"),
    [
        (lambda m, x: F.relu(m.norm(x)), "batch_norm", "its activation"),
        (
            lambda m, x: F.relu6(x.flip(0) + m.norm(x)),
            "batch_norm_add",
            "its residual and its activation",
        ),
        (
            lambda m, x: F.silu(m.norm(x) + m.norm(x.exp())),
            "batch_norm_add",
            "its residual and its activation",
        ),
        (lambda m, x: F.hardtanh(m.norm(x) + x), "batch_norm_add", "its residual"),
    ],
)
@pytest.mark.parametrize("spelling", ["BatchNorm2d", "torchvision"])
def test_away_from_convolutions_it_fuses(function, node, what, spelling):
    outcome = rewritten(Model(function, norm=SPELLINGS[spelling](4)), X)
    assert outcome.done[0] == f"fused with {what}"
    assert outcome.calls[node] == 1


def test_beside_a_convolution_it_stays_standard():
    def block(norm):
        return nn.Sequential(norm(4), nn.ReLU(), nn.Conv2d(4, 4, 1))

    assert_left(rewritten(block(nn.BatchNorm2d), X), "would cost the runtime its layout")
    assert rewritten(block(DetrFrozenBatchNorm2d), X).done == [
        "written as one standard BatchNormalization"
    ]


def test_a_lone_addcmul_is_rewritten_or_noted():
    assert rewritten(SPELLINGS["addcmul"](4), X).done == [
        "written as one standard BatchNormalization"
    ]
    assert_left(rewritten(SPELLINGS["addcmul"](4).half(), X.half()), "not in float32")
    last = by_hand(lambda x, w, b, *_: torch.addcmul(b, x, w))(6)
    assert_left(rewritten(last, X), "not the second axis")
