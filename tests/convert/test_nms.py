"""The TensorRT plugins for NMS, attribute by attribute."""

import numpy as np
import pytest

import opgraft

from .support import FLOAT, INT32, INT64, all_at_once, class_by_class, converted, one_node, padded

CLASSES, BOXES = 3, 40
MMDEPLOY = {"num_classes": CLASSES, "topk": 12, "keep_topk": 40, "background_label_id": -1}
MMDEPLOY |= {"iou_threshold": 0.5, "score_threshold": 0.25, "is_normalized": 0, "clip_boxes": 0}
BATCHED = {"shareLocation": 1, "backgroundLabelId": -1, "numClasses": CLASSES, "topK": 12}
BATCHED |= {"keepTopK": 40, "scoreThreshold": 0.25, "iouThreshold": 0.5, "clipBoxes": 0}
EFFICIENT = {"score_threshold": 0.25, "iou_threshold": 0.5, "max_output_boxes": 90}
EFFICIENT |= {"background_class": -1, "score_activation": 0, "box_coding": 0, "plugin_version": "1"}
EFFICIENT_OUTPUTS = [(INT32, 2), (FLOAT, 3), (FLOAT, 2), (INT32, 2)]


def scene(own=1, inverted=False):
    """A score and an overlap are exactly at their thresholds."""
    random = np.random.default_rng(0)
    corners = random.uniform(-1, 4, (2, BOXES, own, 2))
    boxes = np.concatenate([corners, corners + random.uniform(2, 5, corners.shape)], -1)
    scores = random.uniform(0, 0.9, (2, BOXES, CLASSES))
    scores[1] *= 0.4
    boxes[:, :3] = np.array([[20, 20, 24, 24], [20, 20, 24, 22], [40, 40, 44, 44]])[:, None]
    scores[:, :3, 0] = 0.99, 0.98, 0.25
    if inverted:
        boxes[:, 3::4] = boxes[:, 3::4, :, [2, 1, 0, 3]]
    return boxes.astype(np.float32), scores.astype(np.float32)


def assert_same(found, expected):
    for got in found:
        for ours, theirs in zip(got, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("own", "changes"),
    [
        (1, {}),
        (CLASSES, {"return_index": 1, "background_label_id": 1, "topk": -1, "keep_topk": 9}),
        (1, {"return_index": 1, "clip_boxes": 1, "is_normalized": 1}),
    ],
)
def test_mmdeploys(own, changes, tmp_path):
    attrs, (boxes, scores) = MMDEPLOY | changes, scene(own)
    settings = 0.25, 0.5, attrs["topk"] % 1000, attrs["background_label_id"]
    kept = [class_by_class(*image, *settings) for image in zip(boxes, scores, strict=True)]
    _, best, best_scores, labels, indices = padded(kept, attrs["keep_topk"])
    best = best.clip(0, 1) if attrs["clip_boxes"] else best
    rows = np.where(indices < 0, -1, labels % own * BOXES + indices)
    count = 2 + attrs.get("return_index", 0)
    outputs = [(FLOAT, 3), (INT32, 2), (INT32, 2)][:count]
    found = converted(
        tmp_path, "TRTBatchedNMS", [boxes, scores], outputs, builds=not changes, **attrs
    )
    assert_same(found, [np.concatenate([best, best_scores[..., None]], 2), labels, rows][:count])


def test_an_output_keeps_its_declared_dtype(tmp_path):
    outputs = [(FLOAT, 3), (INT64, 2)]
    found = converted(tmp_path, "TRTBatchedNMS", scene(), outputs, builds=False, **MMDEPLOY)
    assert set(found[0][1].ravel()) == {-1, 0, 1, 2}


@pytest.mark.parametrize(
    ("node", "own", "changes"),
    [
        ("BatchedNMSDynamic_TRT", 1, {}),
        ("BatchedNMS_TRT", CLASSES, {"shareLocation": 0, "backgroundLabelId": 2, "keepTopK": 5}),
        ("BatchedNMSDynamic_TRT", 1, {"isNormalized": 0, "scoreBits": 16}),
        ("BatchedNMSDynamic_TRT", 1, {"clipBoxes": 1, "caffeSemantics": 0}),
    ],
)
def test_nvidias_batched(node, own, changes, tmp_path):
    attrs, (boxes, scores) = BATCHED | changes, scene(own, inverted=True)
    settings = 0.25, 0.5, 12, attrs["backgroundLabelId"], 1 - attrs.get("isNormalized", 1)
    kept = [class_by_class(*image, *settings) for image in zip(boxes, scores, strict=True)]
    count, best, best_scores, labels, _ = padded(kept, attrs["keepTopK"])
    count = count[:, None] if "Dynamic" in node else count
    outputs = [(INT32, count.ndim), (FLOAT, 3), (FLOAT, 2), (FLOAT, 2)]
    found = converted(tmp_path, node, [boxes, scores], outputs, "", builds=not changes, **attrs)
    assert_same(
        found, [count, best.clip(0, 1) if attrs["clipBoxes"] else best, best_scores, labels]
    )


def efficient(boxes, scores, attrs):
    settings = attrs["score_threshold"], 0.5, attrs["background_class"], attrs.get("class_agnostic")
    kept = [all_at_once(*image, *settings) for image in zip(boxes, scores, strict=True)]
    count, *rest, _ = padded(kept, attrs["max_output_boxes"], no_label=0)
    return [count[:, None], *rest]


@pytest.mark.parametrize(
    ("own", "changes"),
    [
        (1, {}),
        (CLASSES, {"background_class": 1, "max_output_boxes": 7}),
        (1, {"class_agnostic": 1}),
    ],
)
def test_nvidias_efficient(own, changes, tmp_path):
    attrs, (boxes, scores) = EFFICIENT | changes, scene(own, inverted=True)
    inputs = [boxes[:, :, 0], scores[..., None]] if own == 1 else [boxes, scores]
    found = converted(
        tmp_path, "EfficientNMS_TRT", inputs, EFFICIENT_OUTPUTS, "TRT", not changes, **attrs
    )
    assert_same(found, efficient(boxes, scores, attrs))


@pytest.mark.parametrize("coding", [0, 1])
@pytest.mark.parametrize("anchor_sets", [0, 1, 2])
def test_efficient_nms_decodes_boxes_and_logits(coding, anchor_sets, tmp_path):
    random = np.random.default_rng(1)
    given = random.uniform(-0.5, 0.5, (2, BOXES, 1, 4)) + (0 if anchor_sets else [0, 0, 1, 1])
    anchors = random.uniform(2, 5, (anchor_sets, BOXES, 1, 4))
    logits, boxes = random.normal(-1, 1, (2, BOXES, CLASSES)), given

    def ordered(each):
        return np.sort(each.reshape(*each.shape[:3], 2, 2), 3).reshape(each.shape)

    if coding:
        centres, sizes = given[..., :2], given[..., 2:]
        if anchor_sets:
            centres = centres * anchors[..., 2:] + anchors[..., :2]
            sizes = np.exp(sizes) * anchors[..., 2:]
        boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], 3)
    elif anchor_sets:
        boxes = ordered(given) + ordered(anchors)
    inputs = [given, logits, *[anchors[:, :, 0]] * bool(anchor_sets)]
    attrs = EFFICIENT | {"box_coding": coding, "score_activation": 1}
    inputs = [each.astype(np.float32) for each in inputs]
    found = converted(tmp_path, "EfficientNMS_TRT", inputs, EFFICIENT_OUTPUTS, "", False, **attrs)
    assert_same(found, efficient(boxes, 1 / (1 + np.exp(-logits)), attrs))


def test_half_precision_in_and_out(tmp_path):
    boxes, scores = (each.astype(np.float16) for each in scene())
    outputs = [(INT32, 2), (10, 3), (10, 2), (INT32, 2)]
    found = converted(
        tmp_path, "EfficientNMS_TRT", [boxes, scores], outputs, "", False, **EFFICIENT
    )
    assert_same(found, efficient(boxes.astype(float), scores, EFFICIENT))


@pytest.mark.parametrize(
    ("node", "attrs", "message"),
    [
        ("TRTBatchedNMS", MMDEPLOY | {"soft": 1}, "does not know its attribute soft"),
        ("TRTBatchedNMS", MMDEPLOY | {"keep_topk": -1}, "keep_topk is not positive"),
        (
            "TRTBatchedNMS",
            MMDEPLOY | {"num_classes": 80},
            "num_classes is 80, and its scores have 3",
        ),
        ("TRTBatchedNMS", MMDEPLOY | {"iou_threshold": -1.0}, "iou_threshold"),
        ("BatchedNMS_TRT", BATCHED | {"isNormalized": 0, "caffeSemantics": 0}, "caffeSemantics"),
        ("EfficientNMS_TRT", EFFICIENT | {"box_coding": 2}, "box_coding is 2"),
        ("EfficientNMS_TRT", EFFICIENT | {"iou_threshold": None}, "lacks the attribute iou_thr"),
    ],
)
def test_what_is_refused(node, attrs, message, tmp_path):
    one_node(old := tmp_path / "old.onnx", node, scene(), [(FLOAT, 3)], **attrs)
    with pytest.raises(opgraft.InputError, match=rf"cannot convert out_0 \({node}\): .*{message}"):
        opgraft.convert_onnx(old, tmp_path / "new.onnx")
    assert list(tmp_path.iterdir()) == [old]
