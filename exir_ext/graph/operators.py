"""Operators and their arguments. Rules and transforms are keyed on what `aten_op` returns."""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.executorch_internals import edge_operator, unwrap_edge_operator
from ptekit.exir_ext.torch_internals import is_composite, schema_of

aten = torch.ops.aten
CASTS = (aten._to_copy.default, aten.to.dtype, aten.to.dtype_layout, aten.to.device)

# Maps the edge dialect's operators that take a dim order to the ATen operators that take a memory format.
_DIM_ORDER_OPERATORS = {
    "dim_order_ops::_clone_dim_order": aten.clone.default,
    "dim_order_ops::_to_dim_order_copy": aten._to_copy.default,
    "dim_order_ops::_empty_dim_order": aten.empty.memory_format,
}
# These composite operators are known never to return an input or a view of one.
_COMPOSITES_THAT_ALLOCATE = frozenset(
    {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "linear", "matmul"}
    | {"batch_norm", "group_norm", "layer_norm", "adaptive_avg_pool2d", "max_pool2d", "relu6"}
)


@cache
def to_aten(target: Any) -> Any:
    """Returns the ATen operator behind an edge operator. `view_copy` and the like become their views."""
    op = unwrap_edge_operator(target)
    if not isinstance(op, OpOverload):
        return op
    if torch.Tag.view_copy in op.tags:
        name, overload = op.__name__.split(".")
        return getattr(getattr(aten, name.removesuffix("_copy")), overload, op)
    return _DIM_ORDER_OPERATORS.get(op.name(), op)


def to_edge(op: Any) -> Any:
    """Returns the edge operator for an ATen operator. Arithmetic on sizes is the same in both dialects."""
    if not isinstance(op, OpOverload) or op is aten.sym_size.int:
        return op
    if op.is_view:
        name, overload = op.__name__.split(".")
        op = getattr(getattr(aten, f"{name}_copy"), overload)
    return edge_operator(op)


def aten_op(node: Node) -> Any:
    """Returns the ATen operator that a node calls, in either dialect, or None if the node is not a call."""
    return to_aten(node.target) if node.op == "call_function" else None


def family(node: Node) -> str:
    """Returns the name of a call's operator without namespace and overload, or "" for any other node."""
    packet = getattr(aten_op(node), "overloadpacket", None)
    return packet.__name__ if packet else ""


def display_name(op: Any) -> str:
    return str(op) if isinstance(op, OpOverload) else getattr(op, "__name__", str(op))


def find_operator(name: str) -> OpOverload | OpOverloadPacket | None:
    """Looks up an operator by a name such as `aten.add.Tensor`, `aten::add.Tensor`, `aten.add` or `add`."""
    parts = name.replace("::", ".").removeprefix("torch.ops.").split(".")
    for path in (parts, ["aten", *parts]):
        resolved: Any = torch.ops
        for part in path:
            resolved = getattr(resolved, part, None)
        if isinstance(resolved, OpOverload | OpOverloadPacket):
            return resolved
    return None


def find_overload(name: str) -> OpOverload:
    """Looks up one overload of an operator by name. Raises a LookupError if there is none."""
    op = find_operator(name)
    if not isinstance(op, OpOverload):
        raise LookupError("there is no such operator")
    return op


def operator_name(op: Any) -> str:
    """Returns the canonical name of an operator that is given as an object or by name.

    That is `aten.add.Tensor` for one overload, and `aten.add` for all of them.
    """
    resolved = to_aten(find_operator(op) if isinstance(op, str) else op)
    if not isinstance(resolved, OpOverload | OpOverloadPacket):
        raise ValueError(f"{op!r} is not an operator; name one as aten.relu or aten.add.Tensor")
    return str(resolved)


def arguments(node: Node) -> dict[str, Any]:
    """Returns a call's arguments by name, in the schema's order, with defaults filled in."""
    schema = schema_of(unwrap_edge_operator(node.target))
    return {
        argument.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(schema.arguments)
    }


def call_in_order(op: OpOverload, args: Sequence[Any]) -> Any:
    """Calls an operator with a value for each parameter of its schema, keyword-only ones included."""
    return op(**{parameter.name: arg for parameter, arg in zip(schema_of(op).arguments, args, strict=True)})


def first_input(node: Node) -> Node:
    return cast(Node, node.args[0] if node.args else next(iter(arguments(node).values())))


def set_arguments(node: Node, **changes: Any) -> None:
    """Changes the named arguments of a call."""
    values = arguments(node) | changes
    schema = schema_of(unwrap_edge_operator(node.target))
    node.args = tuple(values[argument.name] for argument in schema.arguments if not argument.kwarg_only)
    node.kwargs = {
        argument.name: values[argument.name] for argument in schema.arguments if argument.kwarg_only
    }


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def result_index(getitem: Node) -> int:
    """Returns which of its producer's results a `getitem` node selects."""
    return cast(int, getitem.args[1])


def used_results(node: Node) -> set[int]:
    """Returns the indices of the results that are used, for a call that has several."""
    return {result_index(user) for user in node.users if is_getitem(user) and user.users}


def mutates(node: Node) -> bool:
    op = aten_op(node)
    return isinstance(op, OpOverload) and schema_of(op).is_mutable


def written_inputs(node: Node) -> list[Node]:
    """Returns the inputs that a call mutates, according to its schema."""
    if not mutates(node):
        return []
    schema = schema_of(unwrap_edge_operator(node.target))
    values = arguments(node)
    written = [values[argument.name] for argument in schema.arguments if argument.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def may_return_view(op: OpOverload) -> bool:
    return any(result.alias_info for result in schema_of(op).returns)


def may_alias_input(node: Node) -> bool:
    """Says whether a node's result can share memory with a tensor that existed before it."""
    op = aten_op(node)
    if not isinstance(op, OpOverload):
        return True
    if may_return_view(op):
        return True
    # A composite's schema can hide that it returns its input, as those of dropout and type_as do.
    return is_composite(op) and op.overloadpacket.__name__ not in _COMPOSITES_THAT_ALLOCATE
