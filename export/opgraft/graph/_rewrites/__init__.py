"""Finds our operators, and norms to fold, in ordinary PyTorch.

A rule is a module with `NAME` and `apply(graph)`. It matches by what the graph computes, and makes
one pass over it. It works on each place inside `graph.attempt`, so that an error costs only that
place.
"""

import copy
from collections.abc import Collection

from torch import fx
from torch.export import ExportedProgram

from .._capture import sizes_of_one_stay_dynamic
from .._report import Finding
from . import deformable_attention, interlace, masked_conv, norms, temporal_shift, torchvision_ops
from ._graph import MADE_BY, Graph, failure, module_of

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


def _copy_of(graph: fx.Graph) -> fx.Graph:
    """The signature refers to nodes by name, and a plain copy renames one such as `input`."""
    copied = copy.deepcopy(graph)
    for new, old in zip(copied.nodes, graph.nodes, strict=True):
        new.name = old.name
    return copied


def rewrite(
    program: ExportedProgram, only: Collection[str] | None = None
) -> tuple[list[Finding], list[Finding]]:
    """Edits a functional program in place. Gives the rewrites and the near misses.

    `only` names the rules to apply, by default all. A rule that raises is a near miss: the program
    is put back as it was, and the other rules are applied without it.
    """
    rules = {rule.NAME: rule for rule in RULES if only is None or rule.NAME in only}
    signature = program.graph_signature
    failures: list[Finding] = []
    while rules:
        nodes, specs = _copy_of(program.graph), copy.deepcopy(signature)
        running = None
        try:
            with sizes_of_one_stay_dynamic():
                graph = Graph(program)
                for running, rule in rules.items():
                    graph.rule = running
                    rule.apply(graph)
                    graph.prune()
                    graph.check()
            running = None
            graph.finish()
            return graph.rewrites, graph.near_misses + failures
        except Exception as error:
            program.graph_module.graph = nodes
            signature.input_specs, signature.output_specs = specs.input_specs, specs.output_specs
            for name in [running] if running else list(rules):
                failures.append(Finding(name, "", failure(error)))
                del rules[name]
    return [], failures


def by_module(program: ExportedProgram, rewrites: list[Finding]) -> list[tuple[str, str]]:
    """Each rewrite's line, under its own module and its new node's. A fold has two."""
    made = [(module_of(n), n.meta[MADE_BY]) for n in program.graph.nodes if MADE_BY in n.meta]
    pairs = [(finding.module, finding) for finding in rewrites] + made
    return list(dict.fromkeys((module, str(finding)) for module, finding in pairs))
