from ._boxes import rotated, rotated_iou
from ._text import FLOAT, Text


def _body() -> str:
    op = Text()
    first, second = op.inputs("boxes1 boxes2")
    aligned, turn = op.attr("aligned"), op.attr("clockwise").to(FLOAT) * 2.0 - 1.0
    more = second.size(0) - 1
    others = second.reshape(1 + more * aligned, 1 + more * (1 - aligned), 5)
    of_second = 1.0 - op.attr("over_first").to(FLOAT)
    overlap = rotated_iou(rotated(first.unsqueeze(1), turn), rotated(others, turn), of_second)
    op.output("output", op("CastLike", overlap, first))
    return str(op)


BODY = _body()
