import onnx
import pytest
import torch

import opgraft
from opgraft import ops

from .common import Model, rewritten

SCALES = [1 / 4, 1 / 8]
BOXES = torch.tensor([[0, 2, 3, 30, 21], [1, 0, 0, 47, 39], [1, 9, 8, 14, 15.5]])


def levels():
    return torch.randn(2, 8, 10, 12), torch.randn(2, 8, 5, 6)


def pooled(features, boxes, size):
    return ops.pyramid_roi_align(features, boxes, size, SCALES, finest_scale=16)


def three_heads(_, fine, coarse, boxes):
    features = [fine.relu(), coarse.relu()]
    return [pooled(features, boxes, size) for size in (2, 3, (4, 2))]


def test_each_level_is_transposed_once(tmp_path):
    dynamic = (({2: "h", 3: "w"}, {2: "y", 3: "x"}, {0: "k"}),)
    report = opgraft.to_onnx(
        Model(three_heads), (*levels(), BOXES), tmp_path / "m.onnx", dynamic_shapes=dynamic
    )
    assert report.nodes == {"OpgraftPyramidRoiAlign": 3}
    assert len(report.checks) == 4
    nodes = onnx.load(report.path).graph.node
    assert sum(node.op_type == "Transpose" for node in nodes) == 2
    layouts = [each.i for node in nodes for each in node.attribute if each.name == "channels_last"]
    assert layouts == [2, 2, 2]


@pytest.mark.more
def test_a_portable_file_takes_the_shared_levels(tmp_path):
    given = *levels(), BOXES
    report = opgraft.to_onnx(Model(three_heads), given, tmp_path / "m.onnx", portable=True)
    assert len(report.rewrites) >= 3
    assert report.checks
    assert not report.nodes


def test_heads_with_pyramids_of_their_own_are_left():
    def forward(_, fine, coarse, boxes):
        return pooled([fine, coarse], boxes, 2), pooled([fine + 1, coarse + 1], boxes, 2)

    outcome = rewritten(Model(forward), *levels(), BOXES)
    assert not outcome.done
    assert not outcome.missed
    assert outcome.calls["pyramid_roi_align"] == 2
