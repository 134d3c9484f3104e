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
    """Computes the overlap of rotated boxes. The signature is mmcv's, and there is no gradient.

    Args:
        bboxes1: [N, 5], as (cx, cy, w, h, radians).
        bboxes2: [M, 5].
        mode: "iou" divides the intersection by the union, and "iof" by the first box's area.
        aligned: Whether to compare each box only with the one at the same index.
        clockwise: Whether a positive angle turns the x axis towards the y axis.

    Returns:
        [N, M] overlaps from 0 to 1, or [N] if `aligned`.

    Example:
        >>> square = torch.tensor([[0.0, 0, 2, 2, 0]])
        >>> turned = torch.tensor([[0.0, 0, 2, 2, torch.pi / 4]])
        >>> ops.box_iou_rotated(square, turned)
        tensor([[0.7071]])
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
