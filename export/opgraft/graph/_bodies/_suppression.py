"""Greedy suppression as a Loop, which keeps one box of every image in each turn.

NonMaxSuppression would not do. It has no labels or rotation, reads inverted boxes differently, and
does not build on TensorRT-RTX.
"""

from collections.abc import Callable

from ._boxes import Box
from ._text import FLOAT, INT64, LARGEST, Text, Value


def suppression(read: Callable[[Value], Box], iou: Callable[[Box, Box], Value]) -> str:
    op = Text()
    boxes, scores, labels = op.inputs("boxes scores labels")
    asked, scores, gone = op.attr("max_output"), scores.to(FLOAT), op("Div", -1.0, 0.0)
    slots = op("Where", asked < 0, boxes.size(1), asked)
    # A box that is gone from the start comes first. Once all are, it is picked, and gives -1.
    fields = read(op("Pad", boxes.to(FLOAT), [0, 1, 0, 0, 0, 0]))
    labels = op("Pad", labels.to(INT64), [0, 1, 0, 0])
    wanted = scores >= op.attr("score_threshold", "float")
    standing = op("Pad", op("Where", wanted, op("Max", scores, -LARGEST), gone), [0, 1, 0, 0], gone)
    numbers, places = standing.size(1).range(), slots.range()

    def turn(step: Value, _: Value, standing: Value, indices: Value) -> list[Value]:
        best = op("ArgMax", standing, axis=1)
        label, *box = (op("GatherElements", each, best, axis=1) for each in (labels, *fields))
        beaten = op("Equal", labels, label) & (iou(box, fields) > op.attr("iou_threshold", "float"))
        standing = op("Where", op("Or", beaten, op("Equal", numbers, best)), gone, standing)
        indices = op("Where", op("Equal", places, step), best - 1, indices)
        return [op("ReduceSum", best, keepdims=0) > 0, standing, indices]

    empty = op("Expand", -1, op.shape(boxes.size(0), slots))
    body = op.graph(["int64", "bool", "float[?, ?]", "int64[?, ?]"], turn)
    _, indices = op.node("Loop", [slots, slots > 0, standing, empty], {"body": body}, 2)
    op.output("indices", indices)
    op.output("count", op("ReduceSum", (indices >= 0).to(INT64), [1], keepdims=0))
    return str(op)
