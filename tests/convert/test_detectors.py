"""Whole detectors, as other tools export them."""

import warnings

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn

import opgraft
from opgraft.serve._batching.mixing import why_rows_mix

from ..rewrites.common import Model
from ..support.protos import as_ir, interface
from .support import all_at_once, class_by_class, padded

pytestmark = [pytest.mark.more, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
CLASSES, STRIDES = 3, [4.0, 8.0]


def custom(op_type, compute, *inputs, outputs=1, **attrs):
    """`compute` gives the eager result, and torch's tracing exporter writes the node."""

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(_, *tensors):
            return compute(*tensors)

        @staticmethod
        def symbolic(graph, *values):
            return graph.op(op_type, *values, outputs=outputs, **attrs)

    return Node.apply(*inputs)


def as_arrays(*tensors):
    return zip(*(np.array(each.tolist()) for each in tensors), strict=True)


def efficient_nms(boxes, scores):
    def compute(*tensors):
        kept = [all_at_once(b[:, None], s, 0.6, 0.4) for b, s in as_arrays(*tensors)]
        count, best, best_scores, labels, _ = map(torch.tensor, padded(kept, 200, no_label=0))
        return count[:, None].int(), best, best_scores, labels.int()

    attrs = {"score_threshold_f": 0.6, "iou_threshold_f": 0.4, "max_output_boxes_i": 200}
    attrs |= {"background_class_i": -1, "score_activation_i": 0, "box_coding_i": 0}
    return custom("TRT::EfficientNMS_TRT", compute, boxes, scores, outputs=4, **attrs)


def batched_nms(boxes, scores, slots):
    def compute(*tensors):
        kept = [class_by_class(*image, 0.3, 0.5, 50) for image in as_arrays(*tensors)]
        _, best, best_scores, labels, _ = map(torch.tensor, padded(kept, slots))
        return torch.cat([best, best_scores[..., None]], 2), labels.int()

    attrs = {"topk_i": 50, "keep_topk_i": slots, "background_label_id_i": -1, "clip_boxes_i": 0}
    attrs |= {
        "score_threshold_f": 0.3,
        "iou_threshold_f": 0.5,
        "num_classes_i": int(scores.shape[2]),
    }
    return custom("mmdeploy::TRTBatchedNMS", compute, boxes, scores, outputs=2, **attrs)


def gather_topk(data, indices):
    def compute(data, indices):
        return data.gather(1, indices[..., None].expand(-1, -1, data.shape[2]))

    return custom("mmdeploy::GatherTopk", compute, data, indices)


def multi_level_roi_align(rois, maps):
    def compute(rois, *maps):
        coarse = (rois[:, 3:] - rois[:, 1:3]).prod(1).sqrt() >= 16
        fine, large = (
            torchvision.ops.roi_align(each, rois, 3, 1 / stride, 0, True)
            for each, stride in zip(maps, STRIDES, strict=True)
        )
        return torch.where(coarse[:, None, None, None], large, fine)

    attrs = {"output_height_i": 3, "output_width_i": 3, "pool_mode_i": 1, "sampling_ratio_i": 0}
    attrs |= {"featmap_strides_f": STRIDES, "finest_scale_i": 8, "aligned_i": 1}
    return custom("mmdeploy::MMCVMultiLevelRoiAlign", compute, rois, *maps, **attrs)


class OneStage(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 4 + CLASSES, 3, padding=1)

    def candidates(self, features):
        rows = 3 * self.head(features).flatten(2).transpose(1, 2)
        centres, reach = 32 * rows[..., :2].sigmoid(), 14 * rows[..., 2:4].sigmoid() + 1
        return torch.cat([centres - reach, centres + reach], 2), rows[..., 4:].sigmoid()

    def forward(self, images):
        return efficient_nms(*self.candidates(self.stem(images).relu()))


class TwoStage(OneStage):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(8 * 9, 5 * CLASSES)

    def forward(self, images):
        fine = self.stem(images).relu()
        boxes, scores = self.candidates(fine)
        best, indices = scores[..., 0].topk(40)
        proposals = batched_nms(gather_topk(boxes, indices)[:, :, None], best[..., None], 12)[0]
        numbers = torch.arange(images.shape[0]).float()[:, None, None].expand(-1, 12, 1)
        rois = torch.cat([numbers, proposals[..., :4]], 2).flatten(0, 1)
        pooled = multi_level_roi_align(rois, [fine, nn.functional.max_pool2d(fine, 2)])
        rows = self.classifier(pooled.flatten(1)).reshape(-1, 12, CLASSES, 5)
        return batched_nms(proposals[:, :, None, :4] + rows[..., :4], rows[..., 4].sigmoid(), 30)


def traced(model, images, path, axes, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (images,),
            path,
            input_names=["x"],
            dynamic_axes={"x": axes},
            dynamo=False,
            **options,
        )
    return path


@pytest.mark.parametrize("kind", [OneStage, TwoStage])
def test_a_detector_with_plugins_runs_in_stock_onnx_runtime(kind, tmp_path):
    import onnxruntime

    model, images = kind().eval(), torch.randn(3, 3, 32, 32)
    options = {"opset_version": 11, "keep_initializers_as_inputs": True}
    old = traced(model, images[:2], tmp_path / "old.onnx", {0: "batch"}, **options)
    report = opgraft.convert_onnx(old, tmp_path / "new.onnx")
    assert "not checked against the original" in report.notes[0]
    assert len(report.checks) == 4
    before, after = (interface(onnx.load(each))[1] for each in (old, report.path))
    assert [(i.name, i.dtype) for i in before] == [(i.name, i.dtype) for i in after]
    got = onnxruntime.InferenceSession(report.path).run(None, {"x": images.numpy()})
    with torch.no_grad():
        expected = model(images)
    assert len(expected[-1].unique()) >= CLASSES
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    shapes = {"x": [(batch, 3, 32, 32) for batch in (1, 2, 4)]}
    engine = tmp_path / "m.engine"
    assert opgraft.build_engine(report.path, engine, shapes=shapes, backend="tensorrt_rtx").size
    if kind is OneStage:
        assert why_rows_mix(as_ir(onnx.load(report.path))) == ""


# torch's own exporters write no file for the other pairs.
STOCK = [("Deformable DETR", False, 3), ("Deformable DETR", True, 3), ("RF-DETR", True, 2)]
STOCK += [("RT-DETRv2", False, 2), ("D-FINE", False, 2)]


def raw_outputs(model, images):
    result = model.detector(images)
    return result.logits, result.pred_boxes


@pytest.mark.parametrize(
    ("family", "dynamo", "attentions", "slim"),
    [(*each, slim) for each in STOCK for slim in (False, True)],
)
@pytest.mark.slow
def test_a_stock_export_of_a_query_detector(family, dynamo, attentions, slim, tmp_path):
    families = pytest.importorskip("benchmarks.families.transformers")
    subject, old = families.FAMILIES[family](), tmp_path / "old.onnx"
    model = Model(raw_outputs, detector=subject.wrap().detector).eval()
    (images,) = subject.args
    if dynamo:
        axes = (({0: "batch"},),)
        torch.onnx.export(model, (images,), old, input_names=["x"], dynamic_shapes=axes)
    else:
        traced(model, images, old, subject.dynamic_shapes[0], opset_version=17)
    if slim:
        onnx.save(pytest.importorskip("onnxslim").slim(onnx.load(old)), old)
    report = opgraft.convert_onnx(old, tmp_path / "new.onnx", inputs={"x": images.numpy()})
    assert (sum(report.nodes.values()), len(report.checks), report.notes) == (attentions, 4, [])
    assert "transposes" not in str(report)
    assert "GridSample" not in {node.op_type for node in onnx.load(report.path).graph.node}
    shapes = {"x": [images.shape] * 3}
    engine = tmp_path / "m.engine"
    assert opgraft.build_engine(report.path, engine, shapes=shapes, backend="tensorrt_rtx").size
