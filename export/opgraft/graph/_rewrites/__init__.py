"""Finds our operators, and norms to fold, in ordinary PyTorch.

A rule is a module with `NAME` and `apply(graph)`. It matches by what the graph computes, and makes
one pass over it.
"""

from collections.abc import Collection

from torch.export import ExportedProgram

from .._capture import sizes_of_one_stay_dynamic
from .._report import Finding
from . import deformable_attention, interlace, masked_conv, norms, temporal_shift, torchvision_ops
from ._graph import Graph

# Norms come first: a folded one leaves a convolution that a mask may then select from.
RULES = [norms, interlace, temporal_shift, masked_conv, deformable_attention, torchvision_ops]


def with_own_constants(program: ExportedProgram) -> ExportedProgram:
    """Rules add constants, and on torch 2.11 a decomposed program shares its original's."""
    return ExportedProgram(
        program.graph_module,
        program.graph,
        program.graph_signature,
        program.state_dict,
        program.range_constraints,
        program.module_call_graph,
        program.example_inputs,
        dict(program.constants),
        verifiers=program.verifiers,
    )


def rewrite(
    program: ExportedProgram, only: Collection[str] | None = None
) -> tuple[list[Finding], list[Finding]]:
    """Edits a functional program in place. Gives the rewrites and the near misses.

    `only` names the rules to apply, by default all.
    """
    graph = Graph(program)
    with sizes_of_one_stay_dynamic():
        for rule in (rule for rule in RULES if only is None or rule.NAME in only):
            graph.rule = rule.NAME
            rule.apply(graph)
            graph.prune()
    graph.finish()
    return graph.rewrites, graph.near_misses
