"""The table of rules that compute an operator on complex tensors from their parts."""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}


def in_parts(*ops: Any) -> Callable[[Rule], Rule]:
    """Registers a rule, which takes the site and then the operator's arguments in order, defaults filled in.

    A complex tensor reaches it as a `Complex`. It raises a Refusal for arguments that it does not support.
    """

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register
