from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}


def lowers(*ops: Any) -> Callable[[Rule], Rule]:
    """Registers a rule. It takes the builder, then the operator's arguments in order, defaults filled in."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register
