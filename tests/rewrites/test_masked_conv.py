import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from .common import Model, assert_left, rewritten

SPELLINGS = {
    "times bool": lambda y, s: y * (s > 0),
    "bool times": lambda y, s: (s > 0).float() * y,
    "in place": lambda y, s: y.mul_((s > 0).type_as(y)),
    "where": lambda y, s: torch.where(s > 0, y, 0),
    "where not": lambda y, s: torch.where(s > 0, torch.zeros_like(y), y),
    "masked_fill": lambda y, s: y.masked_fill(~(s > 0), 0),
    "expanded": lambda y, s: y * (s > 0).expand(y.shape).float(),
    "one plane": lambda y, s: y * (s[0, 0] > 0),
    "product": lambda y, s: y * ((s > -1).float() * (1 - (s > 1).float())),
}
X, SCORE = torch.randn(2, 4, 5, 6), torch.randn(2, 1, 5, 6)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_with_dynamic_shapes(spelling):
    model = Model(
        lambda m, x: SPELLINGS[spelling](m.conv(x), x[:, :1]), conv=nn.Conv2d(4, 3, 3, padding=1)
    )
    outcome = rewritten(
        model, X, dynamic=[{0: "n", 2: "h", 3: "w"}], other=(torch.randn(3, 4, 7, 4),)
    )
    assert (outcome.modules, outcome.calls["masked_conv2d"], outcome.calls["conv2d"]) == (
        ["conv"],
        1,
        0,
    )


pairs = st.tuples(st.integers(1, 2), st.integers(1, 2))


@given(
    st.sampled_from(list(SPELLINGS)), pairs, pairs, pairs, pairs, st.integers(1, 2), st.booleans()
)
def test_any_convolution(spelling, kernel, stride, padding, dilation, groups, bias):
    conv, x = (
        nn.Conv2d(16, 6, kernel, stride, padding, dilation, groups, bias),
        torch.randn(2, 16, 6, 7),
    )
    model = Model(lambda m, x, score: SPELLINGS[spelling](m.conv(x), score), conv=conv)
    assert rewritten(model, x, torch.randn_like(conv(x)[:, :1])).calls["masked_conv2d"] == 1


def test_after_a_folded_norm_and_with_shared_weights():
    def function(m, x, score):
        mask = F.interpolate((score[..., ::2] > 0).float(), (5, 6))
        return m.norm(m.first(x)) * mask, m.shared(x) * m.fixed, m.shared(-x) * mask

    convs = {"first": nn.Conv2d(4, 3, 1), "shared": nn.Conv2d(4, 3, 3, padding="same")}
    model = Model(function, norm=nn.BatchNorm2d(3), fixed=torch.eye(5, 6), **convs)
    assert rewritten(model, X, SCORE).calls["masked_conv2d"] == 3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x, s: m.conv(x) * s.sigmoid(), "not provably 0 or 1"),
        (lambda m, x, s: m.conv(x) * s, "not provably 0 or 1"),
        (lambda m, x, s: m.conv(x) * ((s > 0) * 2.0), "not provably 0 or 1"),
        (
            lambda m, x, s: (
                m.conv(x) * F.interpolate((s[..., ::2] > 0).float(), (5, 6), mode="bilinear")
            ),
            "not provably",
        ),
        (lambda m, x, s: m.conv(x) * (x > 0), "differs between channels"),
        (lambda m, x, s: ((y := m.conv(x)) * (s > 0), y), "second user"),
        (lambda m, x, s: (y := m.conv(x)) * (y[:, :1] > 0), "second user"),
        (lambda m, x, s: m.depthwise(x) * (s > 0), "too narrow"),
        (lambda m, x, s: torch.where(s > 0, m.conv(x), 1), None),
        (lambda m, x, s: torch.where(s > 0, m.conv(x), x), None),
        (lambda m, x, s: m.conv(x[:1]) * (s > 0), None),
        (lambda m, x, s: m.conv(x) * (s > 0).double(), None),
    ],
)
def test_near_misses(function, reason):
    model = Model(function, conv=nn.Conv2d(4, 4, 1), depthwise=nn.Conv2d(4, 4, 1, groups=4))
    assert_left(rewritten(model, X, SCORE), reason)
