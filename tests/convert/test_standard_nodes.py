"""mmdeploy's nodes that become standard ones."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opgraft
from opgraft.testing._case import assert_close

from .support import FLOAT, INT64, converted, overlap


def assert_gives(folder, node, inputs, *expected, **attrs):
    outputs = [(FLOAT, each.dim()) for each in expected]
    for got, want in zip(
        converted(folder, node, inputs, outputs, ours=0, **attrs)[0], expected, strict=True
    ):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "corners"), [(2, 0, 0, 0), (2, 1, 1, 1), (2, 0, 2, 1), (3, 0, 1, 0)]
)
def test_grid_sampler(rank, mode, padding, corners, tmp_path):
    x, grid = torch.randn(2, 3, *[4, 5, 6][:rank]), torch.randn(2, *[3, 7, 2][:rank], rank)
    how = ["bilinear", "nearest"][mode], ["zeros", "border", "reflection"][padding], bool(corners)
    attrs = {"interpolation_mode": mode, "padding_mode": padding, "align_corners": corners}
    assert_gives(tmp_path, "grid_sampler", [x, grid], F.grid_sample(x, grid, *how), **attrs)


def test_instance_norm(tmp_path):
    x, scale, bias = torch.randn(2, 3, 11), torch.randn(3), torch.randn(3)
    expected = F.instance_norm(x, weight=scale, bias=bias, eps=0.5)
    assert_gives(tmp_path, "TRTInstanceNormalization", [x, scale, bias], expected, epsilon=0.5)


@pytest.mark.parametrize("corners", [0, 1])
def test_bicubic(corners, tmp_path):
    x, attrs = torch.randn(2, 3, 4, 5), {"scale_factor": [2.0, 3.0], "align_corners": corners}
    expected = F.interpolate(x, None, (2, 3), "bicubic", bool(corners))
    assert_gives(tmp_path, "TRTBicubicInterpolate", [x], expected, **attrs)
    with pytest.raises(opgraft.InputError, match="the plugin would truncate"):
        assert_gives(tmp_path, "TRTBicubicInterpolate", [x], expected, scale_factor=[1.5, 2.0])


def test_grid_priors(tmp_path):
    base = torch.randn(3, 4)
    rows = [base + torch.tensor([8 * x, 16 * y] * 2) for y in range(2) for x in range(5)]
    inputs = [base, torch.zeros(2), torch.zeros(5)]
    assert_gives(tmp_path, "GridPriorsTRT", inputs, torch.cat(rows), stride_h=16, stride_w=8)


@pytest.mark.parametrize("rest", [(), (4,), (2, 4)])
def test_gather_topk(rest, tmp_path):
    x, indices = torch.randn(2, 9, *rest), torch.randint(9, (2, 5), dtype=torch.int32)
    assert_gives(tmp_path, "GatherTopk", [x, indices], x[torch.arange(2)[:, None], indices])


def test_scatter(tmp_path):
    x, updates = torch.randn(3, 4, 2), torch.randn(2, 2)
    indices = torch.tensor([[2, 1], [0, 3]], dtype=torch.int32)
    assert_gives(
        tmp_path, "ScatterND", [x, indices, updates], x.index_put(tuple(indices.T), updates)
    )


@pytest.mark.parametrize("mask", [None, (5, 7), (2, 5, 7)])
def test_attention(mask, tmp_path):
    query, key, value = torch.randn(2, 5, 8), torch.randn(2, 7, 8), torch.randn(2, 7, 8)
    masks = [torch.randn(mask)] if mask else []
    weights = (query @ key.mT / 8**0.5 + sum(masks)).softmax(2)
    inputs = [query, key, value, *masks]
    assert_gives(tmp_path, "ScaledDotProductAttentionTRT", inputs, weights @ value, weights)


@pytest.mark.parametrize("least", [0.4, 2])
def test_nms_match(least, tmp_path):
    corners = 6 * torch.rand(2, 25, 2)
    boxes, scores = torch.cat([corners, corners + 4], 2).numpy(), torch.rand(2, 3, 25).numpy()
    expected = []
    for image, label in np.ndindex(2, 3):
        left = list(np.argsort(-scores[image, label]))
        while left and scores[image, label, kept := left.pop(0)] > least:
            near = [i for i in left if overlap(boxes[image, kept], boxes[image, i]) >= 0.3]
            expected += [[image, label, kept, i] for i in near]
            left = [i for i in left if i not in near]
    inputs = [boxes, scores, np.float32([0.3]), np.float32([least])]
    (rows,) = converted(tmp_path, "NMSMatch", inputs, [(INT64, 2)], builds=False, ours=0)[0]
    assert (rows.tolist(), rows.shape[1], bool(expected)) == (expected, 4, least < 1)
