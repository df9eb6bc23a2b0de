"""A complex tensor as two real ones."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.exir_ext.graph.expressions import Expression, Length
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.roles import Role, assign_role

# atan(x) / x as a polynomial in x², lowest power first. It is within 2e-8 for x up to 1 (Abramowitz and
# Stegun, 4.4.49).
_ARCTANGENT = (
    *(1.0, -0.3333314528, 0.1999355085, -0.1420889944, 0.1065626393),
    *(-0.0752896400, 0.0429096138, -0.0161657367, 0.0028662257),
)
_SMALLEST_DIVISOR = 1e-37


@dataclass(frozen=True)
class Complex:
    """A real and an imaginary part. The other operand of its arithmetic may be real, or a Python number."""

    real: Expression
    imag: Expression

    @classmethod
    def of(cls, x: Complex | Expression) -> Complex:
        return x if isinstance(x, Complex) else cls(x, x.apply(aten.full_like.default, 0))

    @classmethod
    def polar(cls, magnitude: Expression, angle: Expression) -> Complex:
        return cls(magnitude * angle.apply(aten.cos.default), magnitude * angle.apply(aten.sin.default))

    def map(self, function: Callable[[Expression], Expression]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def as_pairs(self) -> Expression:
        """Returns what `torch.view_as_real` does."""
        columns = [part.apply(aten.unsqueeze.default, -1) for part in (self.real, self.imag)]
        return self.real.site.cat(columns, -1)

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def squared_abs(self) -> Expression:
        return self.real * self.real + self.imag * self.imag

    def abs(self) -> Expression:
        scaled, scale = self._normalized()
        return scaled.squared_abs().apply(aten.sqrt.default) * scale

    def reciprocal(self) -> Complex:
        scaled, scale = self._normalized()
        return scaled.conj() / (scaled.squared_abs() * scale)

    def _normalized(self) -> tuple[Complex, Expression]:
        """Divides by the larger part, so that squares neither underflow nor overflow. Returns that too."""
        assign_role(self.real.site.origin, Role.POLAR_FORM)
        across, up = (part.apply(aten.abs.default) for part in (self.real, self.imag))
        least = torch.finfo(across.dtype).tiny
        scale = across.apply(aten.maximum.default, up).apply(aten.clamp.default, least, 1 / least)
        return self / scale, scale

    def angle(self) -> Expression:
        """Computes atan2 from the arctangent within one octant, since no GPU runtime has either."""
        assign_role(self.real.site.origin, Role.POLAR_FORM)
        across, up = (part.apply(aten.abs.default) for part in (self.real, self.imag))
        is_flat = up.apply(aten.le.Tensor, across)
        larger = across.where(is_flat, up).apply(aten.clamp.default, _SMALLEST_DIVISOR)
        slope = up.where(is_flat, across) / larger
        angle = (slope * slope).polynomial(_ARCTANGENT) * slope
        angle = angle.where(is_flat, math.pi / 2 - angle)
        angle = (math.pi - angle).where(_has_sign_bit(self.real), angle)
        return (-angle).where(_has_sign_bit(self.imag), angle)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: Any) -> Complex:
        return product(operator.mul, self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Complex | Expression) -> Complex:
        if isinstance(other, Complex):
            return self * other.reciprocal()
        return self.map(lambda part: part / other)

    # These do what the methods of `Expression` do, so that a function can take a real or a complex signal.

    def size(self, axis: int) -> Length:
        return self.real.size(axis)

    def sizes(self, stop: int | None = None) -> list[Length]:
        return self.real.sizes(stop)

    def reshape(self, *sizes: Length) -> Complex:
        return self.map(lambda part: part.reshape(*sizes))

    def transpose(self, one: int, other: int) -> Complex:
        return self.map(lambda part: part.transpose(one, other))

    def slice(self, axis: int, start: Length = 0, end: Length | None = None) -> Complex:
        return self.map(lambda part: part.slice(axis, start, end))

    def resize(self, axis: int, size: Length) -> Complex:
        return self.map(lambda part: part.resize(axis, size))


Signal = Expression | Complex


def real_part(x: Signal) -> Expression:
    return x.real if isinstance(x, Complex) else x


def each_part(function: Callable[[Expression], Expression], x: Signal) -> Signal:
    return x.map(function) if isinstance(x, Complex) else function(x)


def product(multiply: Callable[[Any, Any], Expression], left: Any, right: Any) -> Complex:
    """Extends a bilinear function, such as a matmul, to operands of which at least one is complex."""
    if not isinstance(left, Complex | complex):
        return Complex(multiply(left, right.real), multiply(left, right.imag))
    if not isinstance(right, Complex | complex):
        return Complex(multiply(left.real, right), multiply(left.imag, right))
    return Complex(
        multiply(left.real, right.real) - multiply(left.imag, right.imag),
        multiply(left.real, right.imag) + multiply(left.imag, right.real),
    )


def _has_sign_bit(x: Expression) -> Expression:
    # The reciprocal tells -0.0 from 0.0, and so the angle -π from π.
    return (x + x.apply(aten.reciprocal.default)).apply(aten.lt.Scalar, 0)
