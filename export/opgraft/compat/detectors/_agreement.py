"""Whether two lists of one image's detections are the same, in any order."""

import torch
from torch import Tensor

Detections = dict[str, Tensor]

_SCORE_ERROR, _COORDINATE_ERROR = 1e-3, 1e-3  # relative
_MASK_ERROR = 0.01  # the share of the masks' pixels that may differ


def _distances(ours: Detections, theirs: Detections) -> Tensor:
    """[ours, theirs], where 1 is as far as rounding goes."""
    scores, boxes = theirs["scores"].double(), theirs["boxes"].double()
    by_score = (ours["scores"][:, None] - scores).abs() / (_SCORE_ERROR * scores.abs() + 1e-9)
    limits = _COORDINATE_ERROR * (1 + boxes[:, :4].abs().amax(1, keepdim=True)).expand_as(boxes)
    limits = torch.cat([limits[:, :4], torch.full_like(limits[:, 4:], _COORDINATE_ERROR)], 1)
    by_box = ((ours["boxes"][:, None] - boxes).abs() / limits).amax(2)
    distances = by_score.maximum(by_box).nan_to_num(torch.inf)
    return distances.where(ours["labels"][:, None] == theirs["labels"], torch.inf)


def _describe(detections: Detections, index: int) -> str:
    box = ", ".join(f"{each:.2f}" for each in detections["boxes"][index].tolist())
    return (
        f"label {detections['labels'][index]} at ({box}), scoring {detections['scores'][index]:.4g}"
    )


def _extras_differ(ours: Detections, theirs: Detections) -> str:
    if "masks" in theirs:
        wrong, area = (ours["masks"] ^ theirs["masks"]).sum(), theirs["masks"].sum()
        if wrong > _MASK_ERROR * area:
            return f"its masks differ in {wrong} pixels, where the library's have {area}"
    if "keypoints" in theirs:
        errors = (ours["keypoints"] - theirs["keypoints"]).abs()
        limits = _COORDINATE_ERROR * (1 + theirs["keypoints"].abs())
        if wrong := (~(errors <= limits)).any(-1).sum():
            return f"{wrong} of its keypoints differ, by up to {errors.max():.3g}"
    return ""


def disagreement(ours: Detections, theirs: Detections, limit: int | None) -> str:
    """The first difference, or an empty string. `limit` is the most that ours may hold."""
    if missing := theirs.keys() - ours.keys():
        return f"it gives no {min(missing)}"
    count, available = len(ours["scores"]), len(theirs["scores"])
    if count != min(available, limit or available):
        return f"it finds {count} objects, and the library {available}"
    if not count:
        return ""
    distances, pairs = _distances(ours, theirs), []
    for index, row in enumerate(distances):
        if row.min() > 1:
            return f"the library has no detection like its {_describe(ours, index)}"
        pairs.append(int(row.argmin()))
        distances[:, pairs[-1]] = torch.inf
    scores = theirs["scores"].index_fill(0, paired := ours["labels"].new_tensor(pairs), -torch.inf)
    if scores.max() > ours["scores"].min() * (1 + _SCORE_ERROR):
        return f"it lacks the library's {_describe(theirs, int(scores.argmax()))}"
    return _extras_differ(ours, {name: tensor[paired] for name, tensor in theirs.items()})
