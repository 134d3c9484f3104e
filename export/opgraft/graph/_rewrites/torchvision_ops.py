"""torchvision's `deform_conv2d` and `nms`, which its `batched_nms` calls too."""

import math
from operator import getitem

import torch
from torch.fx import Node

from ._graph import Graph, arguments, aten, kind, value

NAME = "torchvision"


def _deform_conv2d(graph: Graph, node: Node) -> None:
    input, weight, offset, mask, bias, *numbers, groups, offset_groups, modulated = arguments(
        node
    ).values()
    if not all(type(number) is int for number in (*numbers, groups, offset_groups)):
        return graph.miss(node, "its number of channels is dynamic")
    strides, pads, dilations = numbers[:2], numbers[2:4] * 2, numbers[4:]
    new = graph.builder(node)(
        torch.ops.opgraft.deform_conv2d.default,
        *(input, offset, weight, mask if modulated else None, bias),
        *(strides, pads, dilations, groups, 0, offset_groups),
    )
    graph.replace(node, new, "deformable convolution")


def _nms(graph: Graph, node: Node) -> None:
    boxes, scores, threshold = arguments(node).values()
    if isinstance(threshold, Node) or not threshold >= 0:
        return graph.miss(node, "the IoU threshold is not a constant of at least 0")
    emit = graph.builder(node)
    batches = [emit(aten.unsqueeze.default, each, 0) for each in (boxes, scores)]
    both = emit(
        torch.ops.opgraft.nms_padded.default, *batches, None, float(threshold), -math.inf, -1
    )
    indices = emit(aten.select.int, emit(getitem, both, 0), 0, 0)
    kept = emit(aten.index.Tensor, indices, [emit(aten.ge.Scalar, indices, 0)], like=node)
    graph.replace(node, kept, "non-maximum suppression")


_OPERATORS = {"torchvision.deform_conv2d": _deform_conv2d, "torchvision.nms": _nms}


def apply(graph: Graph) -> None:
    for node in graph.nodes():
        replace = _OPERATORS.get(str(kind(node)))
        if replace and value(node.all_input_nodes[0]).dtype != torch.float64:
            replace(graph, node)
