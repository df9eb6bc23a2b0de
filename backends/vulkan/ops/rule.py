"""The table of rules, and how one is called."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from ptekit.exir_ext.verdict import Condition

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
# The conditions of each operator's rule, for the documentation.
CONDITIONS: dict[Any, Sequence[Condition]] = {}


def lowers(*ops: Any, given: Sequence[Condition] = ()) -> Callable[[Rule], Rule]:
    """Registers a rule, with the conditions that it and its helpers have.

    A rule takes the builder, then the operator's arguments in order, defaults filled in. By keyword it may
    ask for the `node`, its `op`, and PyTorch's `dtype` and `shape` for its first result, or else its `size`.
    """

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        CONDITIONS.update(dict.fromkeys(ops, given))
        return rule

    return register


def apply(rule: Callable[..., Any], *args: Any, **about_node: Any) -> Any:
    """Calls a rule, passing only the keyword arguments that it asks for."""
    return rule(*args, **{name: about_node[name] for name in _keywords(rule)})


@cache
def _keywords(rule: Callable[..., Any]) -> list[str]:
    return inspect.getfullargspec(rule).kwonlyargs
