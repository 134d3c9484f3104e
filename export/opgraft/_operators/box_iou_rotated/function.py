from torch import Tensor

from ..._torch.binding import define
from ..._torch.fx import fx_leaf
from ..._torch.transforms import in_forward_mode, under_func_grad

_overlap = define(__name__, "box_iou_rotated")


@fx_leaf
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
    # Those modes take a detached result's derivative to be 0, so there the operator raises instead.
    if not in_forward_mode(bboxes1) and not under_func_grad(bboxes1, bboxes2):
        bboxes1, bboxes2 = bboxes1.detach(), bboxes2.detach()
    output: Tensor = _overlap(
        bboxes1,
        bboxes2,
        over_first=int(mode == "iof"),
        aligned=int(aligned),
        clockwise=int(clockwise),
    )
    return output.squeeze(1) if aligned else output
