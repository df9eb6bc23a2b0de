"""Prints docs/vulkan-operators.md, from the rules."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from ptekit.backends.vulkan.ops import RULES

_HEAD = """\
# Vulkan operators

Generated from the rules by `tools/bazel run //backends/vulkan:operator_table`. The last column has the
reasons that a rule gives when it declines a call. [General limits](vulkan.md#operators) apply to all of them.

| Family | Operators | Declined with the reason |
|---|---|---|
"""


def operator_table() -> str:
    names: dict[Callable[..., Any], set[str]] = defaultdict(set)
    for op, rule in RULES.items():
        names[rule].add(getattr(op, "overloadpacket", op).__name__)
    # Rules with the same conditions share a row.
    rows: dict[tuple[str, str], set[str]] = defaultdict(set)
    for rule, operators in names.items():
        rows[rule.__module__.rpartition(".")[2], "; ".join(dict.fromkeys(_reasons(rule, set())))] |= operators
    return _HEAD + "".join(
        f"| {family} | {', '.join(f'`{name}`' for name in sorted(operators))} | {reasons} |\n"
        for (family, reasons), operators in sorted(rows.items())
    )


def _reasons(function: Callable[..., Any], seen: set[Any]) -> Iterator[str]:
    """The messages of each `require` in a rule, and in the helpers of its module that it calls."""
    seen.add(function)
    for node in ast.walk(ast.parse(inspect.getsource(function))):
        match node:
            case ast.Call(func=ast.Name(id="require"), args=[_, ast.Constant(value=str(reason))]):
                yield reason
            case ast.Call(func=ast.Name(id="require"), args=[_, ast.JoinedStr(values=parts)]):
                yield "".join(str(part.value) if isinstance(part, ast.Constant) else "…" for part in parts)
            case ast.Call(func=ast.Name(id=name)):
                helper = function.__globals__.get(name)
                if (
                    inspect.isfunction(helper)
                    and helper.__module__ == function.__module__
                    and helper not in seen
                ):
                    yield from _reasons(helper, seen)


if __name__ == "__main__":
    print(operator_table(), end="")
