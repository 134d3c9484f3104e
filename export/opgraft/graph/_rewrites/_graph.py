"""What rules read and edit a captured graph with."""

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.operator_schemas import get_signature_for_torch_op

from .._report import Finding

aten = torch.ops.aten

RESHAPES = {
    *(aten.view, aten.reshape, aten._unsafe_view, aten.view_as, aten.reshape_as, aten.flatten),
    *(aten.unflatten, aten.squeeze, aten.unsqueeze, aten.clone, aten.contiguous, aten.alias),
    aten.detach,
}
CASTS = {aten.to, aten._to_copy, aten.type_as}
CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv3d}
# These read only the shape and dtype of their tensor, if they have one.
FACTORIES = {
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.full, aten.full_like, aten.new_full),
    *(aten.ones, aten.ones_like, aten.new_ones, aten.arange, aten.scalar_tensor),
}
_VIEWS = {aten.view, aten.reshape, aten.unflatten, aten.flatten, aten.slice, aten.select}
_UNSET = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided}
_SHAPE_READS = {aten.sym_size, aten.sym_numel, aten._assert_tensor_metadata}
_LIKE_SECOND = {aten.type_as, aten.view_as, aten.reshape_as, aten.expand_as}


def kind(node: Any) -> Any:
    """The operator that a node calls, whichever overload it is, or None."""
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def value(node: Node) -> Any:
    """A tensor with the node's shape and dtype, and no data."""
    return node.meta.get("val")


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def arguments(node: Node) -> dict[str, Any]:
    """Every argument by name, with defaults filled in."""
    operator: Any = node.target
    schemas: Any = get_signature_for_torch_op(operator, return_schemas=True)[1]
    found = {argument.name: argument.default_value for argument in schemas[0].arguments}
    return found | dict(zip(found, node.args, strict=False)) | dict(node.kwargs)


def users(node: Node) -> list[Node]:
    """Those that read the node's values, and not only its shape."""
    return [
        user
        for user in node.users
        if kind(user) not in _SHAPE_READS | FACTORIES
        and not (kind(user) in _LIKE_SECOND and user.args[0] is not node)
    ]


def only_user(node: Node) -> Node | None:
    found = users(node)
    return found[0] if len(found) == 1 else None


def _asserted_zero(number: Any) -> bool:
    """Sizes that come from data are tied to each other only by the graph's assertions."""
    if not isinstance(number, torch.SymInt):
        return False
    sizes: Any = number.node.shape_env
    asserts = itertools.chain(*sizes.deferred_runtime_asserts.values())
    facts = [each.expr for each in asserts if each.expr.is_Equality]
    known = {fact.lhs: fact.rhs for fact in facts if fact.lhs.is_Symbol}
    gap, *zeros = (
        each.xreplace(known).expand()
        for each in (number.node.expr, *(fact.lhs - fact.rhs for fact in facts))
    )
    return bool(gap == 0 or gap in zeros or -gap in zeros)


def same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    """Whether two shapes are equal for every input. It adds no guard."""
    first, second = list(first), list(second)
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        statically_known_true(a == b) or _asserted_zero(a - b) for a, b in pairs
    )


def ancestors(node: Node, inside: Callable[[Node], bool]) -> set[Node]:
    """`node`, and all that it comes from through nodes that are `inside`."""
    found, pending = {node}, [node]
    while pending:
        for source in pending.pop().all_input_nodes:
            if source not in found and inside(source):
                found.add(source)
                pending.append(source)
    return found


def escapes(region: Collection[Node], result: Node) -> bool:
    """Whether anything outside reads an intermediate of the region."""
    return any(user not in region for node in region if node is not result for user in users(node))


class Graph:
    def __init__(self, program: ExportedProgram) -> None:
        self.rule = ""
        self.rewrites: list[Finding] = []
        self.near_misses: list[Finding] = []
        self._program, self._graph = program, program.graph
        signature = program.graph_signature
        placeholders = self._graph.find_nodes(op="placeholder")
        self._specs = dict(zip(placeholders, signature.input_specs, strict=True))
        self._first_input = next(
            (node for node, spec in self._specs.items() if spec.kind == InputKind.USER_INPUT), None
        )
        self._fake_mode: Any = next(
            (value(node).fake_mode for node in self._graph.nodes if is_tensor(node)), None
        )
        self._added: dict[str, Tensor] = {}

        self._merge_repeated_views()

        stored = {**program.state_dict, **program.constants}
        written = set(signature.buffers_to_mutate.values())
        self._stored = {
            node: stored[spec.target].detach()
            for node, spec in self._specs.items()
            if spec.target
            and spec.target not in written
            and torch.is_tensor(stored.get(spec.target))
        }
        self._constant = set(self._stored)
        for node in self._graph.nodes:
            repeatable = torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())
            pure = node.op == "call_function" and repeatable and kind(node) not in _UNSET
            if pure and self._constant.issuperset(node.all_input_nodes):
                self._constant.add(node)

    def _merge_repeated_views(self) -> None:
        """Removing in-place operators makes a view afresh for each of its uses."""
        seen: dict[str, Node] = {}
        for node in self.nodes():
            if kind(node) in _VIEWS and all(user.op != "output" for user in node.users):
                node.replace_all_uses_with(
                    seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
                )
        self.prune()

    def nodes(self) -> list[Node]:
        return [node for node in self._graph.nodes if node.op == "call_function"]

    def is_constant(self, argument: Any) -> bool:
        return not isinstance(argument, Node) or argument in self._constant

    def constant(self, argument: Any) -> Any:
        """The value of an argument that `is_constant`."""
        if not isinstance(argument, Node):
            return argument
        if argument in self._stored:
            return self._stored[argument]
        args, kwargs = map_arg((argument.args, argument.kwargs), self.constant)
        return argument.target(*args, **kwargs)  # type: ignore[operator]

    def add_constant(self, beside: Node, role: str, tensor: Tensor) -> Node:
        """Named after `beside`'s module. The model's own tensors are never written to."""
        name = wanted = f"{module_of(beside) or beside.name}.{role}".replace(".", "_")
        while name in self._added:
            name = f"{wanted}_{len(self._added)}"
        with self._graph.inserting_before(self._first_input):
            node: Node = self._graph.placeholder(f"c_{name}")
        node.target = node.name
        node.meta["val"] = self._fake_mode.from_tensor(tensor, static_shapes=True)
        self._specs[node] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), name)
        self._added[name] = self._stored[node] = tensor
        self._constant.add(node)
        return node

    def builder(self, before: Node, module: Node | None = None) -> Callable[..., Node]:
        """Gives `emit(operator, *args)`, which adds a node as part of `module`'s module.

        A node whose size depends on data names as `like` the node that it will replace.
        """

        def emit(operator: Any, *args: Any, like: Node | None = None, **kwargs: Any) -> Node:
            with self._graph.inserting_before(before):
                node: Node = self._graph.call_function(operator, args, kwargs)
            if like is not None:
                node.meta = dict(like.meta)
                return node
            fake_args, fake_kwargs = map_arg((args, kwargs), value)
            with self._fake_mode:
                node.meta["val"] = operator(*fake_args, **fake_kwargs)
            node.meta["nn_module_stack"] = (module or before).meta.get("nn_module_stack", {})
            return node

        return emit

    def size(self, size: Any, before: Node) -> Any:
        """A dimension as an argument. It comes from the first node that has it."""
        if type(size) is int:
            return size
        for node in itertools.takewhile(lambda node: node is not before, self._graph.nodes):
            if isinstance(value(node), torch.SymInt) and same([value(node)], [size]):
                return node
            for axis, each in enumerate(value(node).shape if is_tensor(node) else ()):
                if type(each) is not int and same([each], [size]):
                    return self.builder(before)(aten.sym_size.int, node, axis)
        raise LookupError(f"no node before {before} has the size {size}")

    def replace(self, old: Node, new: Node, what: str, module: Node | None = None) -> None:
        old.replace_all_uses_with(new)
        for spec in self._program.graph_signature.output_specs if new.users else ():
            if spec.arg.name == old.name:
                spec.arg.name = new.name
        self.rewrites.append(Finding(self.rule, module_of(module or old), what))

    def miss(self, node: Node, reason: str) -> None:
        self.near_misses.append(Finding(self.rule, module_of(node), reason))

    def prune(self) -> None:
        for node in reversed(self.nodes()):
            idle = kind(node) == aten._assert_tensor_metadata or not node.is_impure()
            if idle and not node.users:
                self._graph.erase_node(node)

    def finish(self) -> None:
        program = self._program
        for node in self._graph.find_nodes(op="call_function", target=aten.view.default):
            node.target = aten.reshape.default  # a new node's strides may not be the old one's
        placeholders = self._graph.find_nodes(op="placeholder")
        program.graph_signature.input_specs = [self._specs[node] for node in placeholders]
        program.constants.update(self._added)
        program.graph_module.recompile()


def module_of(node: Node) -> str:
    """The path of the innermost module that made the node. The root's is empty."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0]) if stack else ""


def sizes(emit: Callable[..., Node], node: Node) -> list[Any]:
    """A node's shape, as arguments for new nodes."""
    shape = enumerate(value(node).shape)
    return [
        size if type(size) is int else emit(aten.sym_size.int, node, axis) for axis, size in shape
    ]
