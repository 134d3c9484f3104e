"""Passes over an ONNX graph, whoever wrote it. None needs torch or a runtime.

A rule is an operator's `onnx_rewrite` module. If the graph has a node of the type `NEEDS`, then
`apply(new)` is called with a `Builder` for each node of the type `ROOT`. It gives a few words on
what it made, or None if the node is not its pattern, and raises `Miss` for a near miss.
"""

from collections.abc import Collection
from types import ModuleType

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ..._native import DOMAIN
from ..._onnx.model import SCOPES, module_of
from ..._registry import built_in_parts, find
from .._report import Finding, Miss
from ._builder import Builder
from ._shapes import Shapes


def rules_for(op_types: Collection[str]) -> list[ModuleType]:
    """Those that may match in a graph with these types of node."""
    return [rule for rule in built_in_parts("onnx_rewrite") if rule.NEEDS in op_types]


def rewrite(
    model: ir.Model, shapes: Shapes, rules: Collection[ModuleType]
) -> tuple[list[Finding], list[Finding]]:
    """Edits the model in place. Gives the rewrites and the near misses."""
    rewrites, near_misses = [], []
    for node in [each for each in model.graph.all_nodes() if not each.domain]:
        for rule in (rule for rule in rules if node.op_type == rule.ROOT):
            scopes = node.metadata_props.get(SCOPES)
            place = module_of(scopes) if scopes else node.name or node.outputs[0].name or ""
            try:
                if detail := rule.apply(Builder(model, shapes, node, "rewritten")):
                    rewrites.append(Finding(rule.NAME, place, detail))
            except Miss as miss:
                near_misses.append(Finding(rule.NAME, place, str(miss)))
    if rewrites:
        RemoveUnusedNodesPass()(model)
    return rewrites, near_misses


def tune(model: ir.Model) -> None:
    """Lets each operator's `onnx_tuning` module respell what lies around its nodes, in place."""
    tunings = {name: each for each in built_in_parts("onnx_tuning") for name in each.OPERATORS}
    found = [
        (node, tunings[op.name])
        for node in model.graph.all_nodes()
        if node.domain == DOMAIN and (op := find(DOMAIN, node.op_type)) and op.name in tunings
    ]
    if found:
        shapes = Shapes(model)
        for node, tuning in found:
            tuning.apply(Builder(model, shapes, node, "tuned"))
