"""From a captured program to an ONNX model that keeps our operators as nodes."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils import _pytree as pytree

from .. import ops  # noqa: F401  (registers our operators)
from .._errors import InputError
from .._native import DOMAIN_VERSION, Op
from .._onnx import bodies
from .._onnx.model import SCOPES, module_of
from .._registry import find
from .._torch.binding import DEFINED
from .._torch.calls import as_result, dtype_name, flat_inputs, node_inputs, symbolic_plan
from .._torch.exporting import quiet_torch, sizes_of_one_stay_dynamic
from . import _passes, _precision
from ._diagnosis import refuse_conversion
from ._passes._shapes import Shapes
from ._report import Finding
from ._respelling import respell

_FX_NODE = "pkg.torch.onnx.fx_node"  # a node's metadata, which names the call that it came from
_SOME_SIZE = 7  # for tracing a body, in place of a size that depends on data


@dataclass(frozen=True)
class Options:
    """Those of `to_onnx`."""

    opset: int | None
    precision: str | None
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    dynamic_shapes: Any
    custom_translation_table: Mapping[Any, Any]


def _graph_modules(program: ExportedProgram) -> list[torch.fx.GraphModule]:
    return [
        each for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)
    ]


def _example_size(size: Any) -> int:
    hint = size if type(size) is int else size.node.hint
    return _SOME_SIZE if hint is None else int(hint)


def _use(op: Op, call: torch.fx.Node) -> bodies.Use:
    """Refuses a call that no node can make."""
    args = torch.fx.map_arg(call.args, lambda node: node.meta["val"])
    data = flat_inputs(op, args)[op.data]
    if op.onnx_type is None:
        raise InputError(
            f"the graph calls {op.name}, which only PyTorch runs; export in eval mode, or leave "
            "the call out of the exported model"
        )
    if (dtype := dtype_name(data.dtype)) not in {each[op.data] for each in op.signatures}:
        raise InputError(f"{op.name} cannot be exported in {dtype}; convert the model to float32")
    with data.fake_mode, sizes_of_one_stay_dynamic():
        shapes = [each.shape for each in node_inputs(op, args)]
    return bodies.Use(
        [list(map(_example_size, shape)) for shape in shapes],
        [[i for i, size in enumerate(shape) if not has_static_value(size)] for shape in shapes],
        args[len(op.inputs) :],
    )


def _choose_opset(program: ExportedProgram, asked: int | None, precision: str | None) -> int:
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in program.graph.nodes}
    dtype = "bfloat16" if torch.bfloat16 in dtypes or precision == "bf16" else "float32"
    least = bodies.least_opset(dtype)
    if asked is not None and asked < least:
        raise InputError(f"a model in {dtype} needs opset {least} or later, got {asked}")
    return asked or least


def functional(program: ExportedProgram) -> ExportedProgram:
    """A copy with no in-place operators, which the later steps are free to edit."""
    try:
        with sizes_of_one_stay_dynamic(), quiet_torch():
            copy: ExportedProgram = program.run_decompositions({})
            return copy
    except Exception as error:
        refuse_conversion("torch.export cannot decompose", error)


@functools.cache
def _stand_in(op: Op, node_type: str) -> Callable[..., Any]:
    """For an operator, when the exporter traces the program again. It computes nothing."""

    def opgraft_node(*args: Any) -> Any:
        plan, resolve = symbolic_plan(op, args)
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{op.library.domain}::{node_type}",
            node_inputs(op, args),
            bodies.node_attributes(op, args[len(op.inputs) :]),
            dtypes=[getattr(torch, dtype) for dtype in plan.output_dtypes],
            shapes=[resolve(shape) for shape in plan.output_shapes],
            version=DOMAIN_VERSION,
        )
        return as_result(op, outputs)

    return opgraft_node


def _stand_in_for_ours(
    program: ExportedProgram, opset: int, translated: Collection[Any]
) -> bodies.Bodies:
    """This saves tracing the whole program once more, as a decomposition table would."""
    found = bodies.Bodies(opset)
    for module in _graph_modules(program):
        for call in module.graph.nodes:
            op = DEFINED.get(call.target)
            if op and not {call.target, call.target.overloadpacket} & set(translated):
                call.target = _stand_in(op, found.node_type(op, _use(op, call)))
        module.recompile()
    return found


def _default_output_names(program: ExportedProgram, input_names: Sequence[str] | None) -> list[str]:
    """A result's key or field where it has one, and otherwise "output" or "output_0"."""
    signature = program.graph_signature
    results = pytree.tree_unflatten(signature.user_outputs, program.call_spec.out_spec)
    taken, names = {*signature.user_inputs, *(input_names or ())}, []
    for path, result in pytree.tree_flatten_with_path(results)[0]:
        if result is None:
            continue
        keys = re.findall(r"\w+", pytree.keystr(path))
        name = "_".join(keys if keys and not keys[0].isdigit() else ["output", *keys])
        while name in taken:
            name = f"output_{name}"
        taken.add(name)
        names.append(name)
    return names


def _tidy_nodes(model: ir.Model) -> None:
    """Names our nodes after their modules, and drops stack traces, which hold the user's paths."""
    uses: Counter[str] = Counter()
    for node in model.graph.all_nodes():
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
        if op := find(node.domain, node.op_type):
            module = module_of(node.metadata_props.get(SCOPES))
            name = f"{module}/{op.name}".lstrip("/")
            node.name = f"{name}_{uses[name]}" if uses[name] else name
            uses[name] += 1


def _restore_lost_constants(model: ir.Model) -> None:
    """Where the exporter's optimiser gives two new constants one name, it stores only the last."""
    graph = model.graph
    for node in graph.all_nodes():
        for value in filter(None, node.inputs):
            if value.const_value is not None and not (value.producer() or value.is_initializer()):
                while value.name in graph.initializers:
                    value.name = f"{value.name}_"
                graph.register_initializer(value)


def _rewrite_onnx(
    model: ir.Model, only: Collection[str] | None, translated: Collection[Any]
) -> tuple[list[Finding], list[Finding]]:
    """Nodes that the user's own translations made are left as they are."""
    targets = [f"target=torch.ops.{each}" for each in translated]
    nodes = list(model.graph.all_nodes())
    theirs = {
        node.op_type
        for node in nodes
        if any(target in node.metadata_props.get(_FX_NODE, "") for target in targets)
    }
    rules = _passes.rules_for({node.op_type for node in nodes} - theirs)
    rules = [rule for rule in rules if only is None or rule.NAME in only]
    return _passes.rewrite(model, Shapes(model), rules) if rules else ([], [])


def lower(
    program: ExportedProgram, options: Options, rules: Collection[str] | None
) -> tuple[ir.Model, list[Finding], list[Finding]]:
    """Consumes a program from `functional`. Also gives what the rules for ONNX graphs found."""
    input_names, output_names = options.input_names, options.output_names
    opset = _choose_opset(program, options.opset, options.precision)
    ours = _stand_in_for_ours(program, opset, options.custom_translation_table)
    for module in _graph_modules(program):
        respell(module, set(options.custom_translation_table))
    try:
        with quiet_torch():
            exported = torch.onnx.export(
                program,
                input_names=input_names,
                output_names=output_names or _default_output_names(program, input_names),
                opset_version=opset,
                dynamic_shapes=options.dynamic_shapes,
                custom_translation_table=dict(options.custom_translation_table),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        refuse_conversion("torch.onnx cannot convert", error)
    assert exported is not None
    model: ir.Model = exported.model
    _restore_lost_constants(model)
    for kind, names, values in (
        ("input", input_names, model.graph.inputs),
        ("output", output_names, model.graph.outputs),
    ):
        if len(names or ()) > len(values):
            raise InputError(f"got {len(names or ())} {kind} names for {len(values)} {kind}s")
    if model.opset_imports[""] != opset:
        raise InputError(f"torch.onnx cannot write this model in opset {opset}")

    # Bodies are attached only now, since the exporter's optimiser would inline them.
    used = {node.op_identifier() for node in model.graph.all_nodes()}
    for function in map(ir.serde.deserialize_function, ours.functions()):
        if function.identifier() in used:
            model.functions[function.identifier()] = function
    rewrites, near_misses = _rewrite_onnx(model, rules, options.custom_translation_table)
    if rules is None:
        _passes.tune(model)
    if options.precision:
        _precision.convert(model, options.precision)
    _precision.widen_what_cuda_lacks(model)

    model.metadata_props.update(ours.metadata())
    model.ir_version = max(model.ir_version, bodies.LEAST_IR_VERSION)
    _tidy_nodes(model)
    return model, rewrites, near_misses
