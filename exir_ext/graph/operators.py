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

# The edge dialect's forms that take a dim order in place of a memory format.
_DIM_ORDER_FORMS = {
    "dim_order_ops::_clone_dim_order": aten.clone.default,
    "dim_order_ops::_to_dim_order_copy": aten._to_copy.default,
    "dim_order_ops::_empty_dim_order": aten.empty.memory_format,
}


@cache
def to_aten(target: Any) -> Any:
    """The ATen operator behind an edge operator; `view_copy` and its kin become their views."""
    op = unwrap_edge_operator(target)
    if not isinstance(op, OpOverload):
        return op
    if torch.Tag.view_copy in op.tags:
        name, overload = op.__name__.split(".")
        return getattr(getattr(aten, name.removesuffix("_copy")), overload, op)
    return _DIM_ORDER_FORMS.get(op.name(), op)


def to_edge(op: Any) -> Any:
    """The reverse of `to_aten`. Arithmetic on sizes is the same in both dialects."""
    if not isinstance(op, OpOverload) or op is aten.sym_size.int:
        return op
    if op.is_view:
        name, overload = op.__name__.split(".")
        op = getattr(getattr(aten, f"{name}_copy"), overload)
    return edge_operator(op)


def aten_op(node: Node) -> Any:
    """What a node calls, or None if it is not a call."""
    return to_aten(node.target) if node.op == "call_function" else None


def family(node: Node) -> str:
    """The name of a call's operator, without its namespace and overload. It is empty for any other node."""
    packet = getattr(aten_op(node), "overloadpacket", None)
    return packet.__name__ if packet else ""


def display_name(op: Any) -> str:
    return str(op) if isinstance(op, OpOverload) else getattr(op, "__name__", str(op))


def find_operator(name: str) -> OpOverload | OpOverloadPacket | None:
    """Looks up `aten.add.Tensor`, `aten::add.Tensor`, `aten.add` or `add`."""
    parts = name.replace("::", ".").removeprefix("torch.ops.").split(".")
    for path in (parts, ["aten", *parts]):
        found: Any = torch.ops
        for part in path:
            found = getattr(found, part, None)
        if isinstance(found, OpOverload | OpOverloadPacket):
            return found
    return None


def find_overload(name: str) -> OpOverload:
    if not isinstance(found := find_operator(name), OpOverload):
        raise LookupError("there is no such operator")
    return found


def operator_name(op: Any) -> str:
    """One spelling for an operator given as an object or a name: `aten.add.Tensor`, or `aten.add` for all."""
    found = to_aten(find_operator(op) if isinstance(op, str) else op)
    if not isinstance(found, OpOverload | OpOverloadPacket):
        raise ValueError(f"{op!r} is not an operator; name one as aten.relu or aten.add.Tensor")
    return str(found)


def arguments(node: Node) -> dict[str, Any]:
    """A call's arguments by name, in the schema's order, with defaults filled in."""
    schema = schema_of(unwrap_edge_operator(node.target))
    return {
        argument.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(schema.arguments)
    }


def call_in_order(op: OpOverload, args: Sequence[Any]) -> Any:
    """`args` is the whole schema in order, keyword-only arguments included."""
    return op(**{parameter.name: arg for parameter, arg in zip(schema_of(op).arguments, args, strict=True)})


def first_input(node: Node) -> Node:
    return cast(Node, node.args[0] if node.args else next(iter(arguments(node).values())))


def set_arguments(node: Node, **changes: Any) -> None:
    values = arguments(node) | changes
    schema = schema_of(unwrap_edge_operator(node.target))
    node.args = tuple(values[argument.name] for argument in schema.arguments if not argument.kwarg_only)
    node.kwargs = {
        argument.name: values[argument.name] for argument in schema.arguments if argument.kwarg_only
    }


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def result_index(getitem: Node) -> int:
    return cast(int, getitem.args[1])


def used_results(node: Node) -> set[int]:
    """Which results of an operator with several are read."""
    return {result_index(user) for user in node.users if is_getitem(user) and user.users}


def mutates(node: Node) -> bool:
    op = aten_op(node)
    return isinstance(op, OpOverload) and schema_of(op).is_mutable


def written_inputs(node: Node) -> list[Node]:
    if not mutates(node):
        return []
    schema, values = schema_of(unwrap_edge_operator(node.target)), arguments(node)
    written = [values[argument.name] for argument in schema.arguments if argument.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def may_return_view(op: OpOverload) -> bool:
    return any(result.alias_info for result in schema_of(op).returns)


def may_alias_input(node: Node) -> bool:
    """Whether a node's result can share memory with something that existed before it."""
    op = aten_op(node)
    if not isinstance(op, OpOverload):
        return True
    if may_return_view(op):
        return True
    # A composite's schema can hide that it returns its input, as those of dropout and type_as do.
    return is_composite(op) and op.overloadpacket.__name__ not in _COMPOSITES_THAT_ALLOCATE


_COMPOSITES_THAT_ALLOCATE = frozenset(
    {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "linear", "matmul"}
    | {"batch_norm", "group_norm", "layer_norm", "adaptive_avg_pool2d", "max_pool2d", "relu6"}
)
