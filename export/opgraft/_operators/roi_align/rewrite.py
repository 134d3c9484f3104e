"""torchvision's `roi_align`, and pyramids that several heads pool from."""

from collections import Counter

import torch
from torch.fx import Node

from ..._matching.fx.graph import FxGraph, require_dtype
from ..._matching.fx.nodes import arguments, aten
from ..._matching.rules import Miss, rule


def _replace(graph: FxGraph, node: Node) -> None:
    input, boxes, scale, height, width, sampling_ratio, aligned = arguments(node).values()
    if not all(type(number) in (int, float) for number in (scale, height, width, sampling_ratio)):
        raise Miss("its scale or its output's size is dynamic")
    new = graph.builder(node)(
        torch.ops.opgraft.roi_align.default,
        *(input, boxes, height, width, float(scale), max(sampling_ratio, 0), int(aligned), 0, 0),
    )
    graph.replace(node, new, "RoI align")


@rule("torchvision", "torchvision.roi_align", order=8)
def roi_aligns(graph: FxGraph) -> None:
    for node in graph.nodes("torchvision.roi_align"):
        with graph.attempt(node):
            require_dtype(node.all_input_nodes[0])
            _replace(graph, node)


_PYRAMIDS = "opgraft.pyramid_roi_align", "opgraft.pyramid_roi_align_rotated"


@rule("shared pyramid", *_PYRAMIDS)
def shared_pyramids(graph: FxGraph) -> None:
    """The kernels read levels with channels last, and each node would make its own copy of them."""
    given = {node: arguments(node) for node in graph.nodes(*_PYRAMIDS)}
    given = {node: args for node, args in given.items() if not args["channels_last"]}
    readers = Counter(level for args in given.values() for level in set(args["features"]))
    moved: dict[Node, Node] = {}
    for node, args in given.items():
        if all(readers[level] == 1 for level in args["features"]):
            continue
        with graph.attempt(node):
            emit = graph.builder(node)
            for level in args["features"]:
                moved[level] = moved.get(level) or emit(aten.permute.default, level, [0, 2, 3, 1])
            now = arguments(node) | {"features": [moved[level] for level in args["features"]]}
            new = emit(node.target, *(now | {"channels_last": 2}).values())
            graph.replace(node, new, "one transpose for all heads")
