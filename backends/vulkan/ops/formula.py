"""Operator overloading, so that an elementwise rule can be written as arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.ops import arithmetic, logic
from ptekit.backends.vulkan.ops.builder import Builder


def _method(
    rule: Callable[..., Operand], *settings: object, is_reversed: bool = False
) -> Callable[..., "Formula"]:
    """Turns a rule into a method of `Formula`. With `is_reversed`, it swaps the two terms."""

    def method(self: "Formula", *others: Any) -> "Formula":
        terms = [term.value if isinstance(term, Formula) else term for term in (self, *others)]
        if is_reversed:
            terms.reverse()
        return Formula(self.builder, rule(self.builder, *settings, *terms))

    return method


def _choose(builder: Builder, condition: Operand, chosen: arithmetic.Term, other: arithmetic.Term) -> Operand:
    return logic.where(builder, condition, chosen, other, dtype=arithmetic.common_dtype(chosen, other))


@dataclass(frozen=True, eq=False)
class Formula:
    """An operand whose Python operators append calls.

    The other terms may be formulas, operands or numbers.
    """

    builder: Builder
    value: Operand

    __add__ = __radd__ = _method(arithmetic.add)
    __mul__ = __rmul__ = _method(arithmetic.multiply)
    __sub__ = _method(arithmetic.subtract)
    __rsub__ = _method(arithmetic.subtract, is_reversed=True)
    __truediv__ = _method(arithmetic.divide)
    __rtruediv__ = _method(arithmetic.divide, is_reversed=True)
    __lt__ = _method(logic.compare, "lt")
    __le__ = _method(logic.compare, "le")
    __gt__ = _method(logic.compare, "gt")
    __ge__ = _method(logic.compare, "ge")
    __and__ = _method(logic.logical_and)
    __or__ = _method(logic.logical_or)
    __invert__ = _method(logic.logical_not)
    equals = _method(logic.equal)
    floor = _method(arithmetic.floor)
    log = _method(arithmetic.log)
    exp = _method(arithmetic.unary, "aten.exp.default")
    tanh = _method(arithmetic.unary, "aten.tanh.default")
    sqrt = _method(arithmetic.unary, "aten.sqrt.default")
    rsqrt = _method(arithmetic.unary, "aten.rsqrt.default")
    # `condition.choose(a, b)` is `torch.where(condition, a, b)`.
    choose = _method(_choose)

    @classmethod
    def of(cls, builder: Builder, term: Any, dtype: torch.dtype = torch.float32) -> "Formula":
        return cls(builder, builder.cast(arithmetic.as_term(builder, term), dtype))

    def to(self, dtype: torch.dtype) -> "Formula":
        return Formula.of(self.builder, self.value, dtype)

    def clamp(self, low: float = -math.inf, high: float = math.inf) -> "Formula":
        return Formula(
            self.builder, arithmetic.unary(self.builder, "aten.clamp.default", self.value, low, high)
        )

    def __abs__(self) -> "Formula":
        return Formula(self.builder, arithmetic.absolute(self.builder, self.value, dtype=self.value.dtype))

    def polynomial(self, *coefficients: float) -> "Formula":
        """Evaluates a polynomial in this value, by Horner's rule. The lowest power's coefficient is first."""
        *lower, next_highest, highest = coefficients
        total = Formula(self.builder, arithmetic.add(self.builder, next_highest, self.value, alpha=highest))
        for coefficient in reversed(lower):
            total = total * self + coefficient
        return total
