import math

import torch
import torch.nn.functional as F

from opgraft.testing._case import Operator, gradients_of, randn

NOWHERE = -2


def level_of(box, count, finest_scale):
    w, h = box[3:5] if len(box) == 6 else (box[3] - box[1], box[4] - box[2])
    if not w * h > 0:
        return 0
    return min(max(math.floor(math.log2(math.sqrt(w * h) / finest_scale + 1e-6)), 0), count - 1)


def points_of(box, scale, a):
    """The y and x of each sample, as [output_height, output_width, samples]."""
    if len(box) == 6:
        x, y, w, h, angle = box[1:]
    else:
        x, y, w, h = (box[1] + box[3]) / 2, (box[2] + box[4]) / 2, box[3] - box[1], box[4] - box[2]
        angle = 0
    x, y = (each * scale - a["aligned"] / 2 for each in (x, y))
    sides = []
    for side, bins in ((h, a["output_height"]), (w, a["output_width"])):
        stated = side * scale * a["box_scale"]
        length = stated if a["aligned"] else max(stated, 1)
        count = a["sampling_ratio"] or max(math.ceil(length / bins), 0)
        centres = (torch.arange(bins * count).double() + 0.5) * length / max(bins * count, 1)
        sides.append(centres.view(bins, count) - (length if len(box) == 6 else stated) / 2)
    v, u = sides[0][:, None, :, None], sides[1][None, :, None, :]
    angle = angle if a["clockwise"] else -angle
    sin, cos = math.sin(angle), math.cos(angle)
    return (y + u * sin + v * cos).flatten(2), (x + u * cos - v * sin).flatten(2)


def sample(image, y, x):
    """[C, *y.shape], from an image of [C, H, W]."""
    h, w = image.shape[1:]
    grid = torch.stack([(2 * x + 1) / w - 1, (2 * y + 1) / h - 1], -1).view(1, 1, -1, 2)
    values = F.grid_sample(image[None], grid, padding_mode="border", align_corners=False)
    return values.view(-1, *y.shape).where((y >= -1) & (y <= h) & (x >= -1) & (x <= w), 0)


def each_box(boxes, features, a):
    """Each box's samples, with their y and x, or None for one that is not finite."""
    for box in boxes.tolist():
        if not all(map(math.isfinite, box)):
            yield None
            continue
        level = level_of(box, len(features), a["finest_scale"])
        y, x = points_of(box, a["spatial_scales"][level], a)
        if not y.numel():
            y = x = torch.full((*y.shape[:2], 1), NOWHERE).double()
        image = features[level][int(box[0])]
        yield sample(image.movedim(2, 0) if a["channels_last"] else image, y, x), y, x


def pyramid_reference(boxes, features, **attrs):
    a = {"clockwise": 0} | attrs
    channels = features[0].shape[3 if a["channels_last"] else 1]
    output = features[0].new_zeros(len(boxes), channels, a["output_height"], a["output_width"])
    for k, found in enumerate(each_box(boxes, features, a) if channels else ()):
        if found is None:
            output[k] = math.nan
        else:
            output[k] = found[0].mean(-1) if a["mode"] == "avg" else found[0].max(-1).values
    return output.movedim(1, 3) if a["channels_last"] == 1 else output


def reference(input, boxes, spatial_scale, **attrs):
    one_level = {"spatial_scales": [spatial_scale], "finest_scale": 1, "box_scale": 1}
    return pyramid_reference(boxes, [input], **one_level, **attrs)


def argmax_reference(boxes, features, **a):
    shape = (2, len(boxes), a["output_height"], a["output_width"], features[0].shape[3])
    output = torch.full(shape, NOWHERE).double()
    for k, found in enumerate(each_box(boxes, features, a)):
        if found is not None:
            best = found[0].argmax(-1).movedim(0, 2)
            output[:, k] = torch.stack([each.gather(2, best) for each in found[1:]])
    return output


def backward_reference(grad, boxes, argmax, like, **a):
    levels = [
        torch.zeros(*each.shape[:3], grad.shape[3]).double().requires_grad_() for each in like
    ]
    total = sum(level.sum() for level in levels) * 0
    if argmax is None:
        total = total + (pyramid_reference(boxes, levels, **a).nan_to_num() * grad).sum()
    for k, box in enumerate(boxes.tolist() if argmax is not None else ()):
        image = levels[level_of(box, len(like), a["finest_scale"])][int(box[0])]
        for c in range(grad.shape[3]):
            values = sample(image[None, :, :, c], *argmax[:, k, :, :, c])
            total = total + (values * grad[k, :, :, c]).sum()
    return list(torch.autograd.grad(total, levels))


def axes(shapes, channels_last, **_):
    return ["nhw." if channels_last else "n.hw", "k"]


def pyramid_axes(shapes, channels_last, **_):
    return ["k", ".hw." if channels_last else "..hw"]


COMMON = {
    "output_height": 2,
    "output_width": 3,
    "sampling_ratio": 0,
    "aligned": 1,
    "mode": "avg",
    "channels_last": 0,
}
SINGLE = COMMON | {"spatial_scale": 0.5}
SIZES = [(11, 13), (6, 7), (3, 4)]
PYRAMID = COMMON | {"spatial_scales": [0.5, 0.25, 0.125], "finest_scale": 3.25, "box_scale": 1.0}
EITHER = PYRAMID | {"clockwise": 1, "channels_last": 1}
TURNED, FIXED = {"clockwise": 0}, {"no_gradient": ["boxes"]}

plain = Operator("roi_align", reference, axes, SINGLE, **FIXED)
rotated = Operator("roi_align_rotated", reference, axes, SINGLE | TURNED, **FIXED)
pyramid = Operator("pyramid_roi_align", pyramid_reference, pyramid_axes, PYRAMID, **FIXED)
rotated_pyramid = Operator(
    "pyramid_roi_align_rotated", pyramid_reference, pyramid_axes, PYRAMID | TURNED, **FIXED
)
argmax = Operator("roi_align_argmax", argmax_reference, defaults=EITHER | {"mode": "max"})
backward = Operator("roi_align_backward", backward_reference, defaults=EITHER)


def boxes_of(count, turned=False, images=2, sides=(1, 24)):
    """Exact in every dtype. Some reach outside, and no sample lies where the image ends."""
    image = torch.randint(max(images, 1), (count, 1))
    corner = torch.randint(-4, 8, (count, 2)) + 0.125
    size = torch.randint(*sides, (count, 2)) + torch.randint(2, (count, 2)) / 2
    angle = torch.randint(-64, 64, (count, 1)) / 16
    fields = [corner + 8, size, angle] if turned else [corner, corner + size]
    return torch.cat([image, *fields], 1).double()


def levels_of(channels=3, images=2, last=False, sizes=SIZES):
    shapes = [(images, *size, channels) if last else (images, channels, *size) for size in sizes]
    return [randn(*shape) for shape in shapes]


def forward(name, channels=3, count=5, images=2, edit=lambda boxes: boxes, sides=(1, 24), **attrs):
    """A case of each of the four nodes."""

    def levels():
        return levels_of(channels, images, attrs.get("channels_last"))

    for single, several, turned in ((plain, pyramid, False), (rotated, rotated_pyramid, True)):

        def boxes(turned=turned):
            return edit(boxes_of(count, turned, images, sides))

        single.case(name, lambda boxes=boxes: [levels()[0], boxes()], **attrs)
        several.case(name, lambda boxes=boxes: [boxes(), levels()], **attrs)


def not_finite(boxes):
    for k, bad in enumerate([math.nan, math.inf, -math.inf] * 2):
        boxes[k, k % boxes.shape[1]] = bad
    boxes[6, 3] = -math.inf  # which would count as a side of one pixel
    return boxes


def flat(boxes):
    boxes[0, 3:5] = 0 if boxes.shape[1] == 6 else boxes[0, 1:3]
    return boxes


forward("small")
forward("legacy", 8, sampling_ratio=2, aligned=0, sides=(0, 9), output_height=7, output_width=7)
forward("channels_last", 16, channels_last=1)
forward("max", 8, mode="max")
forward("max_of_odd_channels", 19, 3, mode="max", channels_last=1, sampling_ratio=2)
forward("inverted", count=9, sides=(-9, 9), edit=flat)
forward("inverted_with_samples", count=9, sides=(-9, 9), edit=flat, sampling_ratio=2)
forward("not_finite", count=9, edit=not_finite, aligned=0)
forward("no_boxes", count=0)
SOME = [
    ("wide", {"channels": 280}, 2, {}),
    ("one_channel", {"channels": 1}, 5, {}),
    ("many_bins", {"channels": 8}, 2, {"output_height": 14, "output_width": 11}),
    ("one_bin", {}, 4, {"output_height": 1, "output_width": 1}),
    ("one_pixel", {"sizes": [(1, 1)]}, 5, {}),
]
for name, levels, count, attrs in SOME:
    plain.case(name, lambda s=levels, k=count: [levels_of(**s)[0], boxes_of(k)], **attrs)
rotated.case("clockwise", lambda: [levels_of()[0], boxes_of(5, True)], clockwise=1)
pyramid.case("enlarged", lambda: [boxes_of(9), levels_of()], box_scale=1.5)
rotated_pyramid.case("enlarged", lambda: [boxes_of(9, True), levels_of()], box_scale=1.5)
pyramid.case("last_to_planes", lambda: [boxes_of(5), levels_of(8, last=True)], channels_last=2)
rotated_pyramid.case(
    "last_to_planes", lambda: [boxes_of(5, True), levels_of(last=True)], channels_last=2, mode="max"
)
pyramid.case("one_level", lambda: [boxes_of(4), levels_of()[:1]], spatial_scales=[0.5])
pyramid.case(
    "eight_levels",
    lambda: [boxes_of(12, sides=(0, 12)), levels_of(sizes=[(9, 8 + i) for i in range(8)])],
    spatial_scales=[0.5] * 8,
    finest_scale=0.0625,
)
ON_THE_EDGE = [[0, 0.125, 0.125, side + 0.125, side + 0.125] for side in (7.5, 8, 15.5, 16)]
pyramid.case("thresholds", lambda: [torch.tensor(ON_THE_EDGE), levels_of()], finest_scale=4.0)


def planes():
    """No two samples of a bin are nearly equal, and those outside lose."""
    slopes = torch.tensor([[1, 2, -1], [2, -1, -2]]).double()
    grids = (torch.cartesian_prod(*map(torch.arange, size)).view(*size, 2) for size in SIZES)
    return [(grid.double() @ slopes + 64).expand(2, -1, -1, -1) for grid in grids]


INSIDE = [
    [0, 5, 5, 10, 11],
    [1, 4.5, 6, 17, 15],
    [1, 4, 4, 20, 19],
    [0, 3, 3, 3, 3],
    [math.nan] * 5,
]
argmax.case("small", lambda: [torch.tensor(INSIDE), planes()])
argmax.case("rotated", lambda: [torch.tensor([[1, 12, 11, 9, 7, 0.25]]), planes()])
argmax.case(
    "ties", lambda: [boxes_of(4), [each * 0 for each in levels_of(last=True)]], sampling_ratio=2
)


def for_backward(channels=3, count=5, turned=False, edit=lambda boxes: boxes, max=False):
    grad = randn(count, 2, 3, channels)
    winners = torch.randint(-8, 50, (2, *grad.shape)) / 4 + 0.125 if max else None
    return [grad, edit(boxes_of(count, turned)), winners, levels_of(0, last=True)]


backward.case("mean", for_backward)
backward.case("rotated", lambda: for_backward(8, turned=True), sampling_ratio=2, aligned=0)
backward.case("wide", lambda: for_backward(140, 3), box_scale=1.5)
backward.case("small", lambda: for_backward(max=True), mode="max")
backward.case("not_finite", lambda: for_backward(count=9, edit=not_finite))
backward.case("no_boxes", lambda: for_backward(count=0))


def deformable_reference(input, boxes, offset, spatial_scale, gamma, channels_last, **attrs):
    images, a = input.movedim(3, 1) if channels_last else input, EITHER | attrs
    output = input.new_zeros(len(boxes), images.shape[1], *offset.shape[2:])
    for k, box in enumerate(boxes.tolist()):
        y, x = points_of(box, spatial_scale, a)
        moves = gamma * spatial_scale * offset[k, ..., None].nan_to_num(1e9, 1e9, 1e9)
        y, x = y + (box[4] - box[2]) * moves[1], x + (box[3] - box[1]) * moves[0]
        output[k] = sample(images[int(box[0])], y, x).mean(-1)
    return output.movedim(1, 3) if channels_last else output


def deformable_backward_reference(input, boxes, offset, grad, **attrs):
    found = gradients_of(deformable_reference)(input, boxes, offset, grad, **attrs)
    return found[0], found[2]


MOVED = {name: SINGLE[name] for name in SINGLE.keys() - {"aligned", "mode"}} | {"gamma": 0.125}
deformable = Operator(
    "deform_roi_pool", deformable_reference, lambda *a, **k: [*axes(*a, **k), "k"], MOVED, **FIXED
)
deformable_backward = Operator(
    "deform_roi_pool_backward", deformable_backward_reference, defaults=MOVED | {"channels_last": 1}
)


def with_offsets(name, channels=3, count=5, edit=lambda offset: offset, **attrs):
    def given(last):
        offset = (2 * torch.randint(-64, 64, (count, 2, 2, 3)) + 1).double() / 64
        return [levels_of(channels, last=last)[0], boxes_of(count), edit(offset)]

    deformable.case(name, lambda: given(attrs.get("channels_last")), **attrs)
    deformable_backward.case(name, lambda: [*given(True), randn(count, 2, 3, channels)], **attrs)


with_offsets("small")
with_offsets("channels_last", 16, channels_last=1, sampling_ratio=2)
with_offsets("wide", 280, 2)
with_offsets("not_finite", edit=lambda offset: offset.where(offset.abs() < 1.5, offset / 0))
with_offsets("no_boxes", count=0)
deformable.bad(
    "offset", lambda: [levels_of()[0], boxes_of(2), randn(2, 2, 3, 2)], r"\[2, 2, 2, 3\], got"
)

plain.bad("fields", lambda: [levels_of()[0], boxes_of(2, True)], r"boxes of shape \[K, 5\]")
plain.bad("no_pixels", lambda: [randn(2, 3, 0, 4), boxes_of(2)], "a height and a width from 1")
rotated.bad("fields", lambda: [levels_of()[0], boxes_of(2)], r"boxes of shape \[K, 6\]")
pyramid.bad(
    "channels",
    lambda: [boxes_of(2), [*levels_of()[:2], randn(2, 4, 3, 4)]],
    r"features of shape \[N, C, H, W\] = \[2, 3, 3, 4\]",
)
pyramid.bad(
    "scales", lambda: [boxes_of(2), levels_of()], "each of the 3 levels", spatial_scales=[0.5]
)
backward.bad("argmax", for_backward, "argmax in the mode max", mode="max")
