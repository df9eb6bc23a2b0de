"""Operator overloading on nodes, so that a decomposition with dynamic sizes can be written as arithmetic.

Nothing is traced. The graph gets exactly the calls that are written, and its sizes keep plain formulas.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate, map_arg

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.torch_internals import FloorDiv, ValueRanges, bound_sympy, environment_of
from ptekit.exir_ext.verdict import Refusal

_UNBOUNDED = 2**62


@dataclass(frozen=True)
class Site:
    """The call that is being decomposed. New calls go before it, and inherit its source line and marks."""

    editor: Editor
    origin: Node
    # The constants that `table` has added. Sites may share this.
    tables: dict[Hashable, Node] = field(default_factory=dict)

    def arguments(self) -> dict[str, Any]:
        """Returns the call's arguments by name, with an expression for each node."""
        return {name: map_arg(value, self.read) for name, value in arguments(self.origin).items()}

    def read(self, node: Node) -> Any:
        return Expression(self, node)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Expression:
        args, kwargs = map_aggregate((args, kwargs), lambda x: x.node if isinstance(x, Expression) else x)
        return Expression(self, self.editor.call(self.origin, op, *args, **kwargs))

    def constant(self, value: torch.Tensor) -> Expression:
        # `contiguous` would leave a single element with any stride, which a file cannot hold.
        dense = value.detach().clone(memory_format=torch.contiguous_format)
        return Expression(self, self.editor.add_constant(dense, self.origin.name))

    def table(self, make: Callable[..., torch.Tensor], *settings: Hashable) -> Expression:
        """Returns the constant that `make` computes from the settings, which is added only once."""
        key = (make, settings)
        if self.tables.get(key) not in self.editor.constants:
            self.tables[key] = self.constant(make(*settings)).node
        return Expression(self, self.tables[key])

    def cat(self, parts: Sequence[Expression], axis: int) -> Expression:
        return parts[0] if len(parts) == 1 else self.call(aten.cat.default, list(parts), axis)

    def substitute(self, result: Expression, old: Node | None = None) -> None:
        """Gives the users of the call, or of one of its results, the new result. Nothing is erased.

        The users' views rely on the order of the old result's axes in memory, so the new one gets that order.
        """
        old = old or self.origin
        if torch.is_tensor(result.value):
            order = _memory_order(old.meta["val"])
            if _moves_data(result, order):
                dense = result.apply(aten.permute.default, order).apply(
                    aten.clone.default, memory_format=torch.contiguous_format
                )
                result = dense.apply(aten.permute.default, [order.index(axis) for axis in range(len(order))])
        old.replace_all_uses_with(result.node)


def _arithmetic(on_sizes: Any, on_tensors: Any, *, is_reversed: bool = False) -> Callable[..., Any]:
    """Returns a binary method of `Expression`. Even if reversed, `on_tensors` takes the tensor first."""

    def method(self: Expression, other: Any) -> Any:
        if not isinstance(other, Expression | int | float):
            return NotImplemented
        if torch.is_tensor(self.value):
            return self.apply(on_tensors, other)
        return self.site.call(on_sizes, *((other, self) if is_reversed else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Expression:
    """A tensor or a dynamic size, whose operators and methods insert calls."""

    site: Site
    node: Node

    __add__ = __radd__ = _arithmetic(operator.add, aten.add.Tensor)
    __mul__ = __rmul__ = _arithmetic(operator.mul, aten.mul.Tensor)
    __sub__ = _arithmetic(operator.sub, aten.sub.Tensor)
    __rsub__ = _arithmetic(operator.sub, aten.rsub.Scalar, is_reversed=True)
    __truediv__ = _arithmetic(operator.truediv, aten.div.Tensor)
    __floordiv__ = _arithmetic(operator.floordiv, aten.floor_divide.default)
    __mod__ = _arithmetic(operator.mod, aten.remainder.Tensor)

    def __neg__(self) -> Expression:
        return self.apply(aten.neg.default)

    @property
    def value(self) -> Any:
        """The fake tensor or the symbolic number."""
        return self.node.meta["val"]

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return self.value.dim()

    def known_value(self) -> Any:
        """Computes the value now if it follows from constants alone, and returns None otherwise."""
        if self.node.op != "call_function":
            return self.site.editor.constants.get(self.node)
        known = {}
        for operand in self.node.all_input_nodes:
            known[operand] = self.site.read(operand).known_value()
            if known[operand] is None:
                return None
        op: Any = self.node.target
        if getattr(op, "namespace", None) != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            return None
        args, kwargs = map_arg((self.node.args, self.node.kwargs), known.__getitem__)
        return op(*args, **kwargs)

    def size(self, axis: int) -> Length:
        size = self.value.shape[axis]
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        return self.apply(aten.sym_size.int, axis % self.rank)

    def sizes(self, stop: int | None = None) -> list[Length]:
        """Returns the sizes of all axes, or of those before `stop`."""
        return [self.size(axis) for axis in range(self.rank)[:stop]]

    def apply(self, op: Any, *args: Any, **kwargs: Any) -> Expression:
        """Calls an operator with this as its first argument."""
        return self.site.call(op, self, *args, **kwargs)

    def to(self, dtype: torch.dtype) -> Expression:
        return self if dtype == self.dtype else self.apply(aten._to_copy.default, dtype=dtype)

    def reshape(self, *sizes: Length) -> Expression:
        return self.apply(aten.reshape.default, list(sizes))

    def transpose(self, one: int, other: int) -> Expression:
        return self if (one - other) % self.rank == 0 else self.apply(aten.transpose.int, one, other)

    def slice(self, axis: int, start: Length = 0, end: Length | None = None) -> Expression:
        size = self.value.shape[axis]
        reaches_end = end is None or (isinstance(end, int) and isinstance(size, int) and end >= size)
        if start == 0 and reaches_end:
            return self
        return self.apply(aten.slice.Tensor, axis % self.rank, start, end)

    def pad(self, axis: int, before: int, after: int) -> Expression:
        """Pads an axis with zeros."""
        later_axes = self.rank - 1 - axis % self.rank
        amounts = [*[0, 0] * later_axes, before, after]
        return self.apply(aten.constant_pad_nd.default, amounts) if before or after else self

    def resize(self, axis: int, size: Length) -> Expression:
        """Cuts the end off an axis, or pads it with zeros, whichever gives it this size on each call."""
        missing = (size if isinstance(size, int) else size.value) - self.value.shape[axis]
        most_missing = min(_largest_difference(missing), bound_of(size))
        return self.pad(axis, 0, max(most_missing, 0)).slice(axis, 0, size)

    def polynomial(self, coefficients: Sequence[float]) -> Expression:
        """Evaluates a polynomial in this value, by Horner's rule. The lowest power's coefficient is first."""
        total: Any = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            total = self * total + coefficient
        return total

    def where(self, condition: Expression, other: Expression) -> Expression:
        return self.site.call(aten.where.self, condition, self, other)


# A size is a number if it is static.
Length = int | Expression


def bound_of(size: Length) -> int:
    """Returns the most that a size can be, or raises a Refusal if it has no bound."""
    largest = size if isinstance(size, int) else upper_bound(size.value)
    if largest is None:
        raise Refusal("its length has no upper bound")
    return largest


def example_of(size: Length) -> int | None:
    """Returns what a size is for the example inputs, or None if that depends on data."""
    return size if isinstance(size, int) else size.value.node.hint


def _largest_difference(difference: int | torch.SymInt) -> int:
    """Returns an upper bound on a difference of bounded sizes, for any values from 0 up.

    Interval arithmetic alone would not see that `n - n // 64 * 64` is small, so each quotient of the sum is
    first replaced by a linear bound.
    """
    if isinstance(difference, int):
        return difference
    linear = sympy.Integer(0)
    for term, factor in sympy.expand(difference.node.expr).as_coefficients_dict().items():
        if isinstance(term, FloorDiv) and term.args[1].is_Integer:
            dividend, divisor = term.args
            term = (dividend if factor > 0 else dividend - divisor + 1) / divisor
        linear += factor * term
    known = environment_of(difference).var_to_range
    ranges = {symbol: ValueRanges(0, known[symbol].upper) for symbol in linear.free_symbols}
    largest = bound_sympy(sympy.expand(linear), ranges).upper
    return int(sympy.ceiling(largest)) if largest.is_finite and largest < _UNBOUNDED else _UNBOUNDED


def as_tensor(size: Expression) -> Expression:
    """Returns a dynamic size as a tensor of one integer, by slicing a table, which any backend can do."""
    return size.site.table(torch.arange, bound_of(size) + 1).slice(0, size, size + 1)


def _memory_order(x: torch.Tensor) -> list[int]:
    """Returns the axes by descending stride, as they are for the example's sizes."""

    def stride(axis: int) -> int:
        step = x.stride(axis)
        return step if isinstance(step, int) else step.node.hint or upper_bound(step) or 0

    return sorted(range(x.dim()), key=stride, reverse=True)


def _moves_data(result: Expression, order: list[int]) -> bool:
    """Says whether a tensor has to be copied to be dense, with its axes in this order in memory."""
    expected: Any = 1
    for axis in reversed(order):
        size = result.value.shape[axis]
        if isinstance(size, int) and size == 1:
            continue
        if not statically_known_true(result.value.stride(axis) == expected):
            return True
        expected = expected * size
    return False
