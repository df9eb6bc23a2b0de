"""Prints docs/vulkan-operators.md, from the rules."""

from collections import defaultdict

from ptekit.backends.vulkan.ops import CONDITIONS, RULES

_HEAD = """\
# Vulkan operators

Generated from the rules by `tools/bazel run //backends/vulkan:operator_table`. The last column has the
reasons that a rule gives when it declines a call. [General limits](vulkan.md#operators) apply to all of them.

| Family | Operators | Declined with the reason |
|---|---|---|
"""


def operator_table() -> str:
    # Operators with the same conditions share a row.
    rows: dict[tuple[str, str], set[str]] = defaultdict(set)
    for op, rule in RULES.items():
        family = rule.__module__.rpartition(".")[2]
        reasons = "; ".join(condition.reason for condition in CONDITIONS[op])
        rows[family, reasons].add(getattr(op, "overloadpacket", op).__name__)
    return _HEAD + "".join(
        f"| {family} | {', '.join(f'`{name}`' for name in sorted(operators))} | {reasons} |\n"
        for (family, reasons), operators in sorted(rows.items())
    )


if __name__ == "__main__":
    print(operator_table(), end="")
