from torch import Tensor

from ._binding import define

_overlap = define("box_iou_rotated")


def box_iou_rotated(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: str = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    """The overlap of boxes (cx, cy, w, h, radians): [N, M], or [N] if `aligned`, as in mmcv.

    Mode "iof" divides by the first box's area, and not by the union. There is no gradient.
    """
    if mode not in ("iou", "iof"):
        raise ValueError(f"box_iou_rotated: expected mode to be 'iou' or 'iof', got {mode!r}")
    flags = int(mode == "iof"), int(aligned), int(clockwise)
    output: Tensor = _overlap(bboxes1.detach(), bboxes2.detach(), *flags)
    return output.squeeze(1) if aligned else output
