"""From a captured program to an ONNX model that keeps our operators as nodes."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .. import ops  # noqa: F401  (registers torch.ops.opgraft)
from .._errors import InputError
from .._native import DOMAIN, DOMAIN_VERSION, Op, library
from ..ops._binding import dtype_name, symbolic_plan
from ..runtime._model import SCOPES, module_of
from . import _bodies, _precision
from ._capture import sizes_of_one_stay_dynamic
from ._diagnosis import quiet_torch, refuse_conversion


def _calls(program: ExportedProgram) -> list[tuple[Op, torch.fx.Node]]:
    return [
        (library().ops[node.target.overloadpacket.__name__], node)
        for module in program.graph_module.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
        if getattr(node.target, "namespace", None) == "opgraft"
    ]


def _check_exportable(op: Op, node: torch.fx.Node) -> None:
    dtype = dtype_name(node.all_input_nodes[0].meta["val"].dtype)
    if op.onnx_type is None:
        raise InputError(f"the graph calls {op.name}, which only PyTorch runs; export in eval mode")
    if dtype not in {signature[0] for signature in op.signatures}:
        raise InputError(f"{op.name} cannot be exported in {dtype}; convert the model to float32")


def _choose_opset(program: ExportedProgram, asked: int | None, precision: str | None) -> int:
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in program.graph.nodes}
    dtype = "bfloat16" if torch.bfloat16 in dtypes or precision == "bf16" else "float32"
    least = _bodies.least_opset(dtype)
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


def _as_node(op: Op, *args: Any) -> Any:
    """Stands in for an operator when the exporter traces the program again. It computes nothing."""
    plan, resolve = symbolic_plan(op, args)
    data, inputs = args[0], []
    for index, (arg, tensor) in enumerate(zip(op.inputs, args, strict=False)):
        if tensor is None:
            given = [None if t is None else dtype_name(t.dtype) for t in args[: len(op.inputs)]]
            signature = next(
                types
                for types in op.signatures
                if all(
                    have in (want, None, "bool") for have, want in zip(given, types, strict=False)
                )
            )
            shape, dtype = resolve(plan.input_shapes[index]), getattr(torch, signature[index])
            tensor = data.new_full(shape, arg.when_absent, dtype=dtype)
        inputs.append(tensor.int() if tensor.dtype == torch.bool else tensor)
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{op.onnx_type}",
        inputs,
        _bodies.node_attributes(op, args[len(op.inputs) :]),
        dtypes=[getattr(torch, dtype) for dtype in plan.output_dtypes],
        shapes=[resolve(shape) for shape in plan.output_shapes],
        version=DOMAIN_VERSION,
    )
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@functools.cache
def _stand_in(name: str) -> Callable[..., Any]:
    def opgraft_node(*args: Any) -> Any:
        return _as_node(library().ops[name], *args)

    return opgraft_node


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
        if node.domain == DOMAIN:
            module = module_of(node.metadata_props.get(SCOPES))
            name = f"{module}/{library().onnx_ops[node.op_type].name}".lstrip("/")
            node.name = f"{name}_{uses[name]}" if uses[name] else name
            uses[name] += 1


def lower(
    program: ExportedProgram,
    opset: int | None,
    precision: str | None,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    dynamic_shapes: Any,
) -> ir.Model:
    """Consumes a program from `functional`."""
    opset = _choose_opset(program, opset, precision)
    # Swapping targets saves tracing the whole program once more, as a decomposition table would.
    for op, call in _calls(program):
        _check_exportable(op, call)
        call.target = _stand_in(op.name)
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            module.recompile()
    try:
        with quiet_torch():
            exported = torch.onnx.export(
                program,
                input_names=input_names,
                output_names=output_names or _default_output_names(program, input_names),
                opset_version=opset,
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        refuse_conversion("torch.onnx cannot convert", error)
    assert exported is not None
    model: ir.Model = exported.model
    for kind, names, values in (
        ("input", input_names, model.graph.inputs),
        ("output", output_names, model.graph.outputs),
    ):
        if len(names or ()) > len(values):
            raise InputError(f"got {len(names or ())} {kind} names for {len(values)} {kind}s")
    if model.opset_imports[""] != opset:
        raise InputError(f"torch.onnx cannot write this model in opset {opset}")

    if precision:
        _precision.convert(model, precision)
    _precision.widen_what_cuda_lacks(model)

    # Bodies are attached last, since the exporter's optimiser would inline them.
    used = {node.op_type for node in model.graph.all_nodes() if node.domain == DOMAIN}
    for op_type in sorted(used):
        function = ir.serde.deserialize_function(
            _bodies.function(library().onnx_ops[op_type], opset)
        )
        model.functions[function.identifier()] = function
    model.ir_version = max(model.ir_version, _bodies.LEAST_IR_VERSION)
    _tidy_nodes(model)
    return model
