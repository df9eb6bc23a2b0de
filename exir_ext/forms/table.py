"""The table of fallback decompositions, the decorator that fills it, and the steps that they share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ptekit.exir_ext.torch_internals import bound_sympy, environment_of
from ptekit.exir_ext.verdict import require

Decomposition = TypeVar("Decomposition", bound=Callable[..., Any])

# Maps an operator to its fallback decomposition. That of an optional library is listed by its name.
FORMS: dict[Any, Callable[..., Any]] = {}
# The operators whose decompositions compute positions or series in floats, which fp16 would spoil.
IN_FLOAT32: set[Any] = set()
# Some decompositions pair every element with every other. This limits the size of the tensors that they make.
MAX_PAIRS = 2**24


def decomposes(*ops: Any, needs_float32: bool = False) -> Callable[[Decomposition], Decomposition]:
    """Registers a function as the decomposition of these operators.

    The function takes the operator's arguments. It declines those that it does not support by an assertion,
    or by a Refusal if the user should hear why.
    """

    def register(decomposition: Decomposition) -> Decomposition:
        FORMS.update(dict.fromkeys(ops, decomposition))
        IN_FLOAT32.update(ops if needs_float32 else ())
        return decomposition

    return register


def largest(size: int | torch.SymInt) -> int:
    """Returns an upper bound on a size. Unlike a comparison of the size itself, it assumes nothing."""
    if isinstance(size, int):
        return size
    bound = bound_sympy(size.node.expr, environment_of(size).var_to_range).upper
    require(bound.is_Integer, f"the size {size} has no upper bound")
    return int(bound)


def size_as_float(size: int | torch.SymInt, dtype: torch.dtype) -> torch.Tensor:
    """Returns a size, which may be dynamic, as a tensor of one element."""
    return torch.full((1,), size, dtype=torch.int64).to(dtype)


def as_float32(x: torch.Tensor) -> torch.Tensor:
    """Returns a tensor as float32, and declines the decomposition for one that would lose by that."""
    assert x.dtype != torch.float64 and not x.is_complex()
    return x.float()


def polynomial(x: torch.Tensor, coefficients: Sequence[float]) -> torch.Tensor:
    """Evaluates a polynomial by Horner's rule. The lowest power's coefficient is first."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total
