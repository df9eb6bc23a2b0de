"""Operators that read dynamic sizes, and arithmetic on them."""

import operator
from typing import Any

from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import Dynamic, Size


@lowers(aten.sym_size.int)
def measure(builder: Builder, *_: object, size: Dynamic) -> Dynamic:
    # This refuses a size that no tensor has. The call is dropped later if nothing needs it.
    builder.at_run_time(size)
    return size


@lowers(operator.add, operator.sub, operator.mul, operator.floordiv)
def arithmetic(builder: Builder, left: Size, right: Size, *, op: Any, size: Dynamic) -> Dynamic:
    builder.compute_size(op.__name__, left, right, size)
    return size


@lowers(operator.neg)
def negative(builder: Builder, number: Size, *, size: Dynamic) -> Dynamic:
    return arithmetic(builder, 0, number, op=operator.sub, size=size)


@lowers(operator.mod)
def remainder(builder: Builder, dividend: Size, divisor: Size, *, size: Dynamic) -> Dynamic:
    multiple = builder.materialize_size(dividend // divisor * divisor)
    return arithmetic(builder, dividend, multiple, op=operator.sub, size=size)
