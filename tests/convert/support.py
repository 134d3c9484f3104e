"""Files of one custom node, and what the plugins for NMS compute, in plain Python."""

import numpy as np
import onnx
from onnx import helper

import opgraft

FLOAT, INT32, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64


def one_node(path, op_type, inputs, outputs, domain="mmdeploy", **attrs):
    """Gives the inputs by name. `outputs` are dtype and rank."""
    feeds = {f"in_{i}": np.asarray(tensor) for i, tensor in enumerate(inputs)}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [
        helper.make_tensor_value_info(f"out_{i}", dtype, [None] * rank)
        for i, (dtype, rank) in enumerate(outputs)
    ]
    node = helper.make_node(op_type, feeds, [each.name for each in results], domain=domain, **attrs)
    imports = [helper.make_opsetid("", 11), *[helper.make_opsetid(domain, 1)] * bool(domain)]
    graph = helper.make_graph([node], "old", declared, results)
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=6), path)
    return feeds


def converted(folder, op_type, inputs, outputs, domain="mmdeploy", builds=True, ours=1, **attrs):
    """Gives the new file's results, with kernels and with bodies. It has `ours` of our nodes."""
    feeds = one_node(folder / "old.onnx", op_type, inputs, outputs, domain, **attrs)
    report = opgraft.convert_onnx(folder / "old.onnx", path := folder / "new.onnx", inputs=feeds)
    assert len(report.checks) == (2 if ours else 1)
    onnx.checker.check_model(path, full_check=True)
    if builds:
        assert opgraft.build_engine(path, folder / "m.engine", backend="tensorrt_rtx").size
    found = []
    for kernels, runs_as in (("all", "kernel"), ("none", "body")):
        runner = opgraft.load(path, device="cpu", kernels=kernels)
        assert [node.runs_as for node in runner.nodes] == [runs_as] * ours
        found.append(list(runner.run(feeds).values()))
        types = [helper.np_dtype_to_tensor_dtype(each.dtype) for each in found[-1]]
        assert list(zip(types, map(np.ndim, found[-1]), strict=True)) == outputs
    return found


def overlap(one, other, extra=0):
    def area(low, high):
        return np.prod(np.maximum(high - low + extra, 0))

    (a, b), (c, d) = (np.sort(np.reshape(box, (2, 2)), 0) for box in (one, other))
    common = area(np.maximum(a, c), np.minimum(b, d))
    return common / (area(a, b) + area(c, d) - common) if common else 0


def greedy(candidates, suppresses):
    """Of (score, label, index, box), by falling score."""
    kept = []
    for each in sorted(candidates, key=lambda each: -each[0]):
        if not any(suppresses(other, each) for other in kept):
            kept.append(each)
    return kept


def candidates_of(boxes, scores, background=-1):
    """For one image's [N, 1 or C, 4] and [N, C]."""
    return [
        (score, label, index, boxes[index, label % boxes.shape[1]])
        for (index, label), score in np.ndenumerate(scores)
        if label != background
    ]


def class_by_class(boxes, scores, least, iou, top_k, background=-1, extra=0):
    """What TRTBatchedNMS and BatchedNMS_TRT keep."""
    above = [each for each in candidates_of(boxes, scores, background) if each[0] > least]
    best = []
    for label in range(scores.shape[1]):
        best += sorted((each for each in above if each[1] == label), key=lambda e: -e[0])[:top_k]
    return greedy(best, lambda a, b: a[1] == b[1] and overlap(a[3], b[3], extra) > iou)


def all_at_once(boxes, scores, least, iou, background=-1, agnostic=False):
    """What EfficientNMS_TRT keeps."""
    above = [each for each in candidates_of(boxes, scores, background) if each[0] >= least]
    return greedy(above, lambda a, b: (agnostic or a[1] == b[1]) and overlap(a[3], b[3]) >= iou)


def padded(images, slots, no_label=-1):
    """The counts, boxes, scores, labels and indices of each image's detections."""
    shape = len(images), slots
    boxes, scores = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32)
    labels, indices = np.full(shape, no_label), np.full(shape, -1)
    for image, kept in enumerate(images):
        for slot, each in enumerate(kept[:slots]):
            at = image, slot
            scores[at], labels[at], indices[at], boxes[at] = each
    return (indices >= 0).sum(1), boxes, scores, labels, indices
