"""Finds our operators, and norms to fold, in ordinary PyTorch.

A rule is an operator's `rewrite` module, with `NAME`, `ORDER` and `apply(graph)`. It matches by
what the graph computes, and makes one pass over it. It works on each place inside `graph.attempt`,
so that an error costs only that place.
"""

import copy
from collections.abc import Collection
from types import ModuleType
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from ... import ops  # noqa: F401  (registers the operators that rules emit)
from ..._registry import built_in_parts
from ..._torch.exporting import sizes_of_one_stay_dynamic
from .._report import Finding
from . import _constant_resize
from ._graph import MADE_BY, Graph, failure, module_of


def all_rules() -> list[ModuleType]:
    return sorted([_constant_resize, *built_in_parts("rewrite")], key=lambda rule: rule.ORDER)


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
    program: ExportedProgram, only: Collection[str] | None = None, kept: Collection[Any] = ()
) -> tuple[list[Finding], list[Finding]]:
    """Edits a functional program in place. Gives the rewrites and the near misses.

    `only` names the rules to apply, by default all. No call of an operator in `kept` is
    replaced. A rule that raises is a near miss: the program is put back as it was, and the other
    rules are applied without it.
    """
    rules = [rule for rule in all_rules() if only is None or rule.NAME in only]
    signature = program.graph_signature
    failures: list[Finding] = []
    while rules:
        nodes, specs = _copy_of(program.graph), copy.deepcopy(signature)
        running = None
        try:
            with sizes_of_one_stay_dynamic():
                graph = Graph(program, kept)
                for rule in rules:
                    graph.rule = running = rule.NAME
                    rule.apply(graph)
                    graph.prune()
                    graph.check()
            running = None
            graph.finish()
            return graph.rewrites, graph.near_misses + failures
        except Exception as error:
            program.graph_module.graph = nodes
            signature.input_specs, signature.output_specs = specs.input_specs, specs.output_specs
            blamed = [running] if running else list(dict.fromkeys(rule.NAME for rule in rules))
            failures += [Finding(name, "", failure(error)) for name in blamed]
            rules = [rule for rule in rules if rule.NAME not in blamed]
    return [], failures


def by_module(program: ExportedProgram, rewrites: list[Finding]) -> list[tuple[str, str]]:
    """Each rewrite's line, under its own module and its new node's. A fold has two."""
    made = [(module_of(n), n.meta[MADE_BY]) for n in program.graph.nodes if MADE_BY in n.meta]
    pairs = [(finding.module, finding) for finding in rewrites] + made
    return list(dict.fromkeys((module, str(finding)) for module, finding in pairs))
