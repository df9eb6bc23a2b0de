"""The table of rules.

A rule takes the builder, then the operator's arguments in order, defaults filled in. By keyword it may ask
for the `node`, its `op`, and PyTorch's `dtype` and `shape` for its first result, or else its `size`.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from ptekit.exir_ext.rules import RuleTable

RULES = RuleTable(no_rule="the Vulkan backend has no lowering for it")
CONDITIONS = RULES.conditions
lowers = RULES.lowers


def apply(rule: Callable[..., Any], *args: Any, **about_node: Any) -> Any:
    """Calls a rule, passing only the keyword arguments that it asks for."""
    return rule(*args, **{name: about_node[name] for name in _keywords(rule)})


@cache
def _keywords(rule: Callable[..., Any]) -> list[str]:
    return inspect.getfullargspec(rule).kwonlyargs
