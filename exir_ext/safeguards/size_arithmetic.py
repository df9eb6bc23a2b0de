"""Rewrites arithmetic on sizes in the runtime's few scalar operators, keeping its meaning in Python.

The runtime's remainder has C's sign, and takes no floats. Its maximum and minimum take no floats either. It
has no floor, power, shift or absolute value.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.axes import InputAxes
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.graph.provenance import describe, inherit
from ptekit.exir_ext.torch_internals import ValueRanges, bound_sympy

# A function that applies one of PRIMITIVES to numbers, and returns the result.
Call = Callable[..., Any]

# The runtime's scalar operators, each with its name in the namespace executorch_prim.
PRIMITIVES: dict[Any, str] = {
    **{op: op.__name__ for op in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{op: op.__name__ for op in (operator.floordiv, operator.truediv, math.ceil, math.trunc, round)},
    **{op: op.__name__ for op in (operator.eq, operator.lt, operator.le, operator.gt, operator.ge)},
    **{op: op.__name__ for op in (torch.sym_float, torch.sym_int, torch.sym_not, torch.sym_ite)},
}
_LARGEST_POWER = 16


def _remainder(call: Call, dividend: Any, divisor: Any) -> Any:
    multiple = call(operator.mul, call(operator.floordiv, dividend, divisor), divisor)
    return call(operator.sub, dividend, multiple)


def _maximum(call: Call, one: Any, other: Any) -> Any:
    return call(torch.sym_ite, call(operator.gt, one, other), one, other)


def _minimum(call: Call, one: Any, other: Any) -> Any:
    return call(torch.sym_ite, call(operator.lt, one, other), one, other)


def _power(call: Call, base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int | float) or exponent % 1 or not 0 < abs(exponent) <= _LARGEST_POWER:
        return NotImplemented
    product = base
    for _ in range(abs(int(exponent)) - 1):
        product = call(operator.mul, product, base)
    return product if exponent > 0 else call(operator.truediv, 1.0, product)


def _sum(call: Call, terms: list[Any]) -> Any:
    total, *rest = terms
    for term in rest:
        total = call(operator.add, total, term)
    return total


def _shift_by(op: Any) -> Callable[..., Any]:
    return lambda call, number, bits: call(op, number, 2**bits) if isinstance(bits, int) else NotImplemented


# Decompositions into PRIMITIVES. Each takes a Call and the operator's arguments, and returns NotImplemented
# for arguments that it does not support.
IN_PRIMITIVES: dict[Any, Callable[..., Any]] = {
    operator.mod: _remainder,
    operator.pow: _power,
    operator.lshift: _shift_by(operator.mul),
    operator.rshift: _shift_by(operator.floordiv),
    operator.pos: lambda _, x: x,
    operator.abs: lambda call, x: _maximum(call, x, call(operator.neg, x)),
    operator.ne: lambda call, one, other: call(torch.sym_not, call(operator.eq, one, other)),
    operator.and_: lambda call, one, other: call(torch.sym_ite, one, other, False),
    operator.or_: lambda call, one, other: call(torch.sym_ite, one, True, other),
    math.floor: lambda call, x: call(operator.neg, call(math.ceil, call(operator.neg, x))),
    torch.sym_max: _maximum,
    torch.sym_min: _minimum,
    torch.sym_sum: _sum,
}


def keep_python_arithmetic(program: ExportedProgram) -> None:
    """Rewrites, in place, each scalar operation that the runtime lacks or computes differently."""
    for module in program.graph_module.modules():
        if not isinstance(module, GraphModule):
            continue
        if nodes := list(_nodes_to_rewrite(module.graph, lower_bounds={})):
            for node in nodes:
                _rewrite(node)
            module.recompile()
            # An output may have a new name.
            Editor(program).commit()


def require_python_arithmetic(program: ExportedProgram) -> None:
    """Refuses what `keep_python_arithmetic` would rewrite, in a program that can no longer be edited."""
    # Tracing records a range that starts at 1 as starting at 2.
    lower_bounds = {
        symbol: 1 if low <= 2 else low for symbol, (low, _) in InputAxes(program).declared_spans().items()
    }
    for graph in programs.graphs(program):
        for node in _nodes_to_rewrite(graph, lower_bounds):
            raise PtekitError(
                f"{describe(node)}: ExecuTorch's runtime would not compute this from sizes as Python does. "
                "Use ptekit.lower, which rewrites it"
            )


def _nodes_to_rewrite(graph: Graph, lower_bounds: Mapping[sympy.Symbol, int]) -> Iterator[Node]:
    """Yields the scalar operations that the runtime would not compute as Python does.

    It skips those that only an assertion uses, since ExecuTorch drops them. `lower_bounds` has the bounds
    that may be relied on. Any other size may be zero.
    """
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        if _is_number(node):
            is_needed = not needed.isdisjoint(node.users)
        else:
            is_needed = aten_op(node) is not aten._assert_scalar.default
        if is_needed:
            needed.add(node)
    for node in graph.nodes:
        is_arithmetic = node.op == "call_function" and _is_number(node)
        if is_arithmetic and node in needed and not _runtime_matches_python(node, lower_bounds):
            yield node


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _runtime_matches_python(node: Node, lower_bounds: Mapping[sympy.Symbol, int]) -> bool:
    if node.target in PRIMITIVES or node.target is operator.getitem or hasattr(node.target, "namespace"):
        return True
    operands = map_arg(node.args, lambda operand: operand.meta["val"])
    if not all(isinstance(operand, int | torch.SymInt) for operand in operands):
        return False
    if node.target is operator.mod:
        return all(_is_never_negative(operand, lower_bounds) for operand in operands)
    return node.target in (torch.sym_max, torch.sym_min)


def _is_never_negative(number: Any, lower_bounds: Mapping[sympy.Symbol, int]) -> bool:
    if isinstance(number, int):
        return number >= 0
    formula = number.node.expr
    if not all(symbol.is_nonnegative for symbol in formula.free_symbols):
        return False
    ranges = {symbol: ValueRanges(lower_bounds.get(symbol, 0), 2**31) for symbol in formula.free_symbols}
    return bool(bound_sympy(formula, ranges).lower >= 0)


def _rewrite(node: Node) -> None:
    def call(op: Any, *args: Any) -> Node:
        if op is torch.sym_ite and any(isinstance(value, float | torch.SymFloat) for value in _values(args)):
            args = (args[0], *map(as_float, args[1:]))
        with node.graph.inserting_before(node):
            inserted = node.graph.call_function(op, args)
        inherit(inserted, node)
        inserted.meta["val"] = op(*_values(args))
        return inserted

    def as_float(number: Any) -> Any:
        if isinstance(number, Node):
            return call(torch.sym_float, number)
        # `torch.sym_ite` chooses only between two symbolic numbers, so the constant is made symbolic.
        symbolic = call(torch.sym_float, node.all_input_nodes[0])
        return call(operator.add, call(operator.mul, symbolic, 0.0), float(number))

    target, args = _without_bitwise_integers(node)
    result = IN_PRIMITIVES[target](call, *args) if target in IN_PRIMITIVES else NotImplemented
    if result is NotImplemented:
        raise PtekitError(
            f"{describe(node)}: ExecuTorch's runtime cannot compute this from a dynamic size. "
            "Put the size into a tensor first, as in torch.scalar_tensor(n)"
        )
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def _without_bitwise_integers(node: Node) -> tuple[Any, tuple[Any, ...]]:
    """Returns a call's operator and arguments, with a mask of an integer's lowest bits as a remainder.

    The operator is None for any other `&` or `|` of integers, which the runtime cannot compute.
    """
    if node.target not in (operator.and_, operator.or_) or isinstance(node.meta["val"], torch.SymBool):
        return node.target, node.args
    number, mask = reversed(node.args) if isinstance(node.args[0], int) else node.args
    if node.target is operator.and_ and isinstance(mask, int) and mask >= 0 and mask & (mask + 1) == 0:
        return operator.mod, (number, mask + 1)
    return None, ()


def _values(args: tuple[Any, ...]) -> Any:
    return map_arg(args, lambda operand: operand.meta["val"])
