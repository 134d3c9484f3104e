import math

import torch

from opgraft.testing._case import Operator

from . import box_iou_rotated as rotated
from . import nms


def finalists(scores, factors, starts, score_threshold, top_k, per_class):
    """Each candidate's last score, which is NaN if it is dropped."""
    boxes, classes = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    pools = classes if per_class else torch.bucketize(boxes.contiguous(), starts, right=True)
    wanted = (scores > score_threshold).flatten()
    for pool in pools.unique() if top_k else ():
        members = (wanted & (pools.flatten() == pool)).nonzero()[:, 0]
        wanted[members[scores.flatten()[members].argsort(descending=True, stable=True)[top_k:]]] = 0
    return (scores * factors[:, None]).flatten().where(wanted, math.nan)


def reference(boxes, scores, factors, starts, *, iou_threshold, score_threshold, max_output, **how):
    batch, count, classes = scores.shape
    factors = scores.new_ones(batch, count) if factors is None else factors
    starts = torch.tensor([0]) if starts is None else starts
    limits = score_threshold, how["top_k"], how["top_k_per_class"]
    kept_boxes = boxes.new_zeros(batch, max_output, boxes.shape[3])
    kept_scores = scores.new_zeros(batch, max_output)
    labels, indices = torch.full((2, batch, max_output), -1)
    for image in range(batch):
        last = finalists(scores[image], factors[image], starts, *limits)
        left = (~last.isnan()).nonzero()[:, 0]
        table = boxes[image].expand(-1, classes, -1).flatten(0, 1)[left]
        compete = how["class_agnostic"] == 1 or len(left) < how["class_agnostic"]
        groups = None if compete else left[None] % classes
        order, n = nms.reference(
            table[None], last[None, left], groups, iou_threshold, -math.inf, max_output
        )
        order = order[0, :n]
        kept_boxes[image, :n], kept_scores[image, :n] = table[order], last[left[order]]
        labels[image, :n], indices[image, :n] = left[order] % classes, left[order] // classes
    return kept_boxes, kept_scores, labels, indices, (labels >= 0).sum(1)


DEFAULTS = {
    "iou_threshold": 0.375,
    "score_threshold": -1.0,
    "max_output": 30,
    "top_k": 0,
    "top_k_per_class": 0,
    "class_agnostic": 0,
}
aligned, turned = (
    Operator(name, reference, ["bn", "bn", "bn", ""], DEFAULTS, exact=True, differentiable=False)
    for name in ("multiclass_nms", "multiclass_nms_rotated")
)


def inputs(make, batch, count, classes, extent, shared=True, starts=None):
    """Scores are few, so that they tie. With `starts` there are factors too."""
    own = 1 if shared else classes
    boxes = make(batch * count * own, extent)
    return [
        boxes.view(batch, count, own, boxes.shape[1]),
        torch.randint(-50, 50, (batch, count, classes)).double() / 8,
        2.0 ** torch.randint(-2, 2, (batch, count)).double() if starts else None,
        torch.tensor(starts) if starts else None,
    ]


def few_and_many(make):
    given = inputs(make, 2, 30, 3, 30)
    given[1] = given[1].abs()
    given[1][0, :20, 0] = -2
    return given


def odd_scores(make):
    given = inputs(make, 1, 30, 2, 60, starts=[0])
    given[1][0, :, 0] = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0]).repeat(6)
    given[2][0, :8] = torch.tensor([math.nan, 0.0, -1.0, math.nan]).repeat(2)
    return given


for op, make in ((aligned, nms.upright), (turned, rotated.boxes)):

    def case(name, *args, op=op, make=make, **attrs):
        op.case(name, lambda: inputs(make, *args), **attrs)

    case("small", 2, 12, 3, 8, True, [0, 7], top_k=6, max_output=9)
    case("shared_boxes", 2, 41, 19, 20)
    case("own_boxes", 3, 33, 4, 10, False, max_output=90)
    case("best_of_each_class", 2, 70, 17, 20, top_k=3, top_k_per_class=1, max_output=60)
    case("best_of_each_level", 2, 150, 5, 30, True, [0, 110, 110, 147], top_k=20, max_output=60)
    case("top_k_past_the_boxes", 1, 9, 2, 30, False, top_k=5000, top_k_per_class=1)
    case("agnostic", 2, 40, 3, 30, class_agnostic=1)
    case("agnostic_own_boxes", 2, 40, 3, 30, False, [0], class_agnostic=1, top_k=50)
    # The images have 70 and 90 candidates, and so only the second is split.
    op.case("split", lambda make=make: few_and_many(make), class_agnostic=90, max_output=90)
    case("one_class", 1, 300, 1, 40, score_threshold=3.0)
    case("all_dropped", 1, 20, 2, 30, score_threshold=99.0, top_k=4)
    case("no_slots", 2, 9, 2, 30, max_output=0)
    case("no_boxes", 2, 0, 2, 30, top_k=4)
    case("no_images", 0, 4, 2, 30)
    op.case("odd_scores", lambda make=make: odd_scores(make), top_k=40, max_output=45)

# Most are suppressed, so the output does not fill and every chunk is sorted.
aligned.case(
    "chunks", lambda: inputs(nms.upright, 2, 1500, 3, 12), max_output=400, iou_threshold=0.125
)
aligned.case("stops_in_a_chunk", lambda: inputs(nms.upright, 1, 900, 4, 40), max_output=600)
# CUDA takes a turn for each 1,024 slots, and the last turn takes all the candidates that are left.
aligned.case("turns", lambda: inputs(nms.upright, 1, 1100, 3, 40), max_output=1100)
aligned.case("fills_in_a_turn", lambda: inputs(nms.upright, 2, 700, 2, 900), max_output=1050)
turned.case(
    "ends_before_a_turn",
    lambda: inputs(rotated.boxes, 2, 28, 41, 30),
    max_output=1100,
    score_threshold=5.75,
)
aligned.case(
    "degenerate", lambda: [nms.degenerate()[0][:, :, None], torch.rand(1, 60, 2)], max_output=90
)


def replaced(index, tensor):
    given = lambda: inputs(nms.upright, 1, 5, 3, 9, starts=[0])  # noqa: E731
    return lambda: [tensor if i == index else each for i, each in enumerate(given())]


aligned.bad("boxes", replaced(0, torch.ones(1, 5, 2, 4)), r"1 or C, 4\] = \[1, 5, 3, 4\]")
aligned.bad("factors", replaced(2, torch.ones(1, 4)), r"score_factors of shape \[B, N\]")
aligned.bad("no_classes", replaced(1, torch.ones(1, 5, 0)), "1 to 1048576 classes, got 0")
aligned.bad("no_levels", replaced(3, torch.ones(0)), "1 to 64 levels, got 0")
turned.bad("width", replaced(2, torch.ones(1, 5)), r"boxes of shape \[B, N, 1 or C, 5\]")
