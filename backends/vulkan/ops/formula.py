"""Lets a rule that works element by element be written as the arithmetic that it is."""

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
    def method(self: "Formula", *others: Any) -> "Formula":
        terms = [each.value if isinstance(each, Formula) else each for each in (self, *others)]
        return Formula(self.graph, rule(self.graph, *settings, *terms[:: -1 if is_reversed else 1]))

    return method


def _choose(graph: Builder, condition: Operand, chosen: Any, other: Any) -> Operand:
    return logic.where(graph, condition, chosen, other, dtype=arithmetic.common_dtype(chosen, other))


@dataclass(frozen=True, eq=False)
class Formula:
    """An operand, whose operators append calls. Their other terms are formulas, operands or numbers."""

    graph: Builder
    value: Operand

    __add__ = __radd__ = _method(arithmetic.add)
    __mul__ = __rmul__ = _method(arithmetic.multiply)
    __sub__, __rsub__ = _method(arithmetic.subtract), _method(arithmetic.subtract, is_reversed=True)
    __truediv__, __rtruediv__ = _method(arithmetic.divide), _method(arithmetic.divide, is_reversed=True)
    __lt__, __le__, __gt__, __ge__ = (_method(logic.compare, name) for name in ("lt", "le", "gt", "ge"))
    __and__, __or__, __invert__ = _method(logic.both), _method(logic.either), _method(logic.negation)
    equals, floor, log = _method(logic.equal), _method(arithmetic.floor), _method(arithmetic.log)
    exp, tanh, sqrt, rsqrt = (
        _method(arithmetic.unary, f"aten.{name}.default") for name in ("exp", "tanh", "sqrt", "rsqrt")
    )
    # Of a condition: the first term where it holds, and otherwise the second.
    choose = _method(_choose)

    @classmethod
    def of(cls, graph: Builder, term: Any, dtype: torch.dtype = torch.float32) -> "Formula":
        return cls(graph, graph.cast(arithmetic.plain(graph, term), dtype))

    def to(self, dtype: torch.dtype) -> "Formula":
        return Formula.of(self.graph, self.value, dtype)

    def clamp(self, low: float = -math.inf, high: float = math.inf) -> "Formula":
        return Formula(self.graph, arithmetic.unary(self.graph, "aten.clamp.default", self.value, low, high))

    def __abs__(self) -> "Formula":
        return Formula(self.graph, arithmetic.absolute(self.graph, self.value, dtype=self.value.dtype))

    def polynomial(self, *coefficients: float) -> "Formula":
        """Lowest power first."""
        *lower, next_highest, highest = coefficients
        total = Formula(self.graph, arithmetic.add(self.graph, next_highest, self.value, alpha=highest))
        for coefficient in reversed(lower):
            total = total * self + coefficient
        return total
