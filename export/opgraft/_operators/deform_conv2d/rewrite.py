"""torchvision's `deform_conv2d`."""

import torch
from torch.fx import Node

from ...graph._rewrites._graph import Graph, Miss, require_dtype
from ...graph._rewrites._nodes import arguments, kind

NAME = "torchvision"
ORDER = 6


def _replace(graph: Graph, node: Node) -> None:
    input, weight, offset, mask, bias, *numbers, groups, offset_groups, modulated = arguments(
        node
    ).values()
    if not all(type(number) is int for number in (*numbers, groups, offset_groups)):
        raise Miss("its number of channels is dynamic")
    strides, pads, dilations = numbers[:2], numbers[2:4] * 2, numbers[4:]
    new = graph.builder(node)(
        torch.ops.opgraft.deform_conv2d.default,
        *(input, offset, weight, mask if modulated else None, bias),
        *(strides, pads, dilations, groups, 0, offset_groups),
    )
    graph.replace(node, new, "deformable convolution")


def apply(graph: Graph) -> None:
    for node in graph.nodes():
        if str(kind(node)) == "torchvision.deform_conv2d":
            with graph.attempt(node):
                require_dtype(node.all_input_nodes[0])
                _replace(graph, node)
