"""The table of fallback decompositions, and the decorator that fills it."""

from collections.abc import Callable
from typing import Any, TypeVar

Decomposition = TypeVar("Decomposition", bound=Callable[..., Any])

# Maps an ATen operator to its fallback decomposition.
FORMS: dict[Any, Callable[..., Any]] = {}
# Some decompositions pair every element with every other. This limits the size of the tensors that they make.
MAX_PAIRS = 2**24


def decomposes(*ops: Any) -> Callable[[Decomposition], Decomposition]:
    """Registers a function as the decomposition of these operators.

    The function takes the operator's arguments. It declines those that it does not support by an assertion.
    """

    def register(decomposition: Decomposition) -> Decomposition:
        FORMS.update(dict.fromkeys(ops, decomposition))
        return decomposition

    return register
