"""A convolution whose output is selected by a boolean mask, or multiplied by one."""

from typing import Any

import torch
from torch.fx import Node

from ...ops._arguments import pair
from ...ops._masked_conv2d import conv_pads
from ._graph import (
    CASTS,
    RESHAPES,
    Graph,
    arguments,
    aten,
    is_tensor,
    kind,
    same,
    sizes,
    users,
    value,
)

NAME = "masked convolution"

_KEEP_VALUES = (
    RESHAPES
    | CASTS
    | {
        *(aten.expand, aten.expand_as, aten.slice, aten.select, aten.permute, aten.transpose),
        *(aten.upsample_nearest2d, aten.max_pool2d),
    }
)
# Narrower groups are padded to this on CUDA, which costs more than a mask saves.
_LEAST_GROUP_CHANNELS = 8


def _is_boolean(graph: Graph, node: Any) -> bool:
    """Whether every value is provably 0 or 1."""
    if not is_tensor(node):
        return False
    if value(node).dtype == torch.bool:
        return True
    if graph.is_constant(node):
        values = graph.constant(node)
        return bool(((values == 0) | (values == 1)).all())
    if kind(node) == aten.mul:
        return all(_is_boolean(graph, factor) for factor in node.args)
    complement = kind(node) == aten.rsub and list(arguments(node).values())[1:] == [1, 1]
    return (complement or kind(node) in _KEEP_VALUES) and _is_boolean(graph, node.args[0])


def _is_zero(graph: Graph, argument: Any) -> bool:
    if kind(argument) in (aten.zeros, aten.zeros_like, aten.new_zeros):
        return True
    return graph.is_constant(argument) and not torch.as_tensor(graph.constant(argument)).any()


def _selection(graph: Graph, node: Node, conv: Node) -> tuple[Node, bool] | None:
    """The mask by which `node` keeps some of `conv`, and whether it marks what is dropped."""
    args: list[Any] = list(node.args)
    if kind(node) == aten.mul and is_tensor(other := args[args[0] is conv]) and other is not conv:
        return other, False
    if kind(node) == aten.masked_fill and args[0] is conv and _is_zero(graph, args[2]):
        return args[1], True
    if (
        kind(node) == aten.where
        and len(args) == 3
        and _is_zero(graph, args[2 if args[1] is conv else 1])
    ):
        return args[0], args[2] is conv
    return None


def _padded_shape(node: Node) -> list[Any]:
    return [1] * (4 - value(node).dim()) + list(value(node).shape)


def _only_converts(mask: Node) -> bool:
    """A cast, or a repeat along the channels."""
    repeats = kind(mask) in (aten.expand, aten.expand_as)
    return kind(mask) in CASTS or (repeats and not same(_padded_shape(mask)[1:2], [1]))


def _replace(graph: Graph, node: Node, conv: Node, mask: Node, inverted: bool) -> None:
    emit, args = graph.builder(node, conv), arguments(conv)
    strides, dilations = (pair(NAME, name, args[name]) for name in ("stride", "dilation"))
    pads = conv_pads(args["padding"], value(args["weight"]), strides, dilations)
    if value(mask).dtype != torch.bool:
        mask = emit(aten.gt.Scalar, mask, 0)
    if inverted:
        mask = emit(aten.logical_not.default, mask)
    batch, _, height, width = [1, 1, 1, *sizes(emit, mask)][-4:]
    mask = emit(aten.reshape.default, mask, [batch, height, width])
    inputs = (args["input"], mask, args["weight"], args["bias"])
    new = emit(
        torch.ops.opgraft.masked_conv2d.default,
        *inputs,
        strides,
        pads,
        dilations,
        args["groups"],
        0,
    )
    graph.replace(node, new, "computes only where the mask is set", conv)


def _consider(graph: Graph, conv: Node, node: Node) -> None:
    output = value(conv)
    if not (found := _selection(graph, node, conv)) or not same(value(node).shape, output.shape):
        return
    mask, inverted = found
    while _only_converts(mask) and _is_boolean(graph, mask.args[0]):
        mask = mask.all_input_nodes[0]
    shape = _padded_shape(mask)
    if not same(shape[2:], output.shape[2:]) or value(node).dtype != output.dtype:
        return
    weight, groups = value(arguments(conv)["weight"]), arguments(conv)["groups"]
    if not _is_boolean(graph, mask):
        if same(shape[1:2], [1]):
            graph.miss(conv, "the mask is not provably 0 or 1")
    elif not same(shape[1:2], [1]):
        graph.miss(conv, "the mask differs between channels")
    elif len(users(conv)) > 1:
        graph.miss(conv, "the dense result has a second user")
    elif groups > 1 and weight.shape[1] < _LEAST_GROUP_CHANNELS:
        graph.miss(conv, "its groups are too narrow to gain")
    else:
        _replace(graph, node, conv, mask, inverted)


def apply(graph: Graph) -> None:
    for conv in graph.nodes():
        if (
            kind(conv) == aten.conv2d
            and value(conv).dim() == 4
            and value(conv).dtype != torch.float64
        ):
            for user in users(conv):
                _consider(graph, conv, user)
