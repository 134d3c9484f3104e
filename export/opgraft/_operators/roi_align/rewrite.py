"""torchvision's `roi_align`."""

import torch
from torch.fx import Node

from ...graph._rewrites._graph import Graph, Miss, require_dtype
from ...graph._rewrites._nodes import arguments, kind

NAME = "torchvision"
ORDER = 8


def _replace(graph: Graph, node: Node) -> None:
    input, boxes, scale, height, width, sampling_ratio, aligned = arguments(node).values()
    if not all(type(number) in (int, float) for number in (scale, height, width, sampling_ratio)):
        raise Miss("its scale or its output's size is dynamic")
    new = graph.builder(node)(
        torch.ops.opgraft.roi_align.default,
        *(input, boxes, height, width, float(scale), max(sampling_ratio, 0), int(aligned), 0, 0),
    )
    graph.replace(node, new, "RoI align")


def apply(graph: Graph) -> None:
    for node in graph.nodes():
        if str(kind(node)) == "torchvision.roi_align":
            with graph.attempt(node):
                require_dtype(node.all_input_nodes[0])
                _replace(graph, node)
