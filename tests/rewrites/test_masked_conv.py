import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from .common import Model, assert_left, rewritten


def assign(y, index, fill=0):
    y[index] = fill
    return y


SPELLINGS = {
    "assigned": lambda y, s: assign(y, (s < 0).expand_as(y)),
    "assigned by plane": lambda y, s: assign(y, (slice(None), slice(None), s[0, 0] < 0)),
    "assigned by a repeat": lambda y, s: assign(y, ~(s > 0).repeat(1, y.shape[1], 1, 1)),
    "repeated": lambda y, s: y * (s > 0).float().repeat(1, y.shape[1], 1, 1),
    "interleaved": lambda y, s: y * (1 - (s > 0).float().repeat_interleave(y.shape[1], 1)),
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
        (lambda m, x, s: m.conv(x) * s.repeat(1, 4, 1, 1), "not provably 0 or 1"),
        (lambda m, x, s: m.conv(x) * (x > 0), "differs between channels"),
        (lambda m, x, s: m.conv(x) * (x[:, :2] > 0).repeat(1, 2, 1, 1), "differs between channels"),
        (lambda m, x, s: m.conv(x) * (s[..., :3] > 0).repeat(1, 4, 1, 2), "between channels"),
        (lambda m, x, s: assign(m.conv(x), x > 0), "differs between channels"),
        (lambda m, x, s: assign(m.conv(x), (s > 0).expand_as(x), 1), None),
        (lambda m, x, s: m.conv(x).index_put([(s > 0).expand_as(x)], x.new_zeros(()), True), None),
        (
            lambda m, x, s: m.conv(x) * (s > 0).half().view(torch.bfloat16).float(),
            "not provably 0 or 1",
        ),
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


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x, s: assign(m.conv(x), x[:, :, 0, 0] > 0), "does not index the height"),
        (lambda m, x, s: assign(m.conv(x).permute(0, 2, 3, 1), s[:, 0] > 0), "rearranged"),
    ],
)
def test_an_assignment_along_other_axes_is_left(function, reason):
    """torch 2.16 captures these as `masked_fill`, in which they are not even near the pattern."""
    outcome = rewritten(Model(function, conv=nn.Conv2d(4, 4, 1)), X, SCORE)
    assert_left(outcome, None if outcome.calls["masked_fill"] else reason)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1), (5, 6)])
@pytest.mark.parametrize("learned", [False, True])
def test_a_gain_of_one_is_no_mask(shape, learned):
    model = Model(
        lambda m, x: m.conv(x) * m.gain, conv=nn.Conv2d(4, 3, 1 if shape[1:] == (6,) else (5, 6))
    )
    model.gain = nn.Parameter(torch.ones(shape)) if learned else torch.ones(shape)
    assert_left(rewritten(model, X), "not provably 0 or 1")


def test_parameters_prove_nothing():
    def model(function):
        made = Model(function, conv=nn.Conv2d(4, 3, 1))
        made.pattern, made.token = nn.Parameter(torch.eye(5, 6)), nn.Parameter(torch.zeros(3, 1, 1))
        return made

    assert_left(rewritten(model(lambda m, x: m.conv(x) * m.pattern), X), "not provably 0 or 1")
    assert_left(rewritten(model(lambda m, x: m.conv(x).where(x[:, :1] > 0, m.token)), X))


def test_a_scalar_mask_on_one_pixel():
    model = Model(lambda m, x: m.conv(x) * (x.sum() > 0), conv=nn.Conv2d(4, 3, (5, 6)))
    assert rewritten(model, X.abs(), other=(-X.abs(),)).calls["masked_conv2d"] == 1


def test_a_plane_that_is_one_pixel_only_in_the_example():
    model = Model(lambda m, x: m.conv(x) * (x.mean((1, 2, 3), True) > 0), conv=nn.Conv2d(4, 3, 1))
    assert_left(rewritten(model, X[..., :1, :1].clone(), dynamic=[{2: "h", 3: "w"}], other=(X,)))


def test_float64_is_a_near_miss():
    model = Model(lambda m, x: m.conv(x) * (x[:, :1] > 0), conv=nn.Conv2d(4, 3, 1).double())
    assert_left(rewritten(model, X.double()), "does not compute in float64")
