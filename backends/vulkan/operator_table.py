"""Prints docs/vulkan-operators.md, from the rules."""

from ptekit.backends.vulkan.ops import RULES

_HEAD = """\
# Vulkan operators

Generated from the rules by `tools/bazel run //backends/vulkan:operator_table`. The last column has the
reasons that a rule gives when it declines a call. [General limits](vulkan.md#operators) apply to all of them.

"""


def operator_table() -> str:
    return _HEAD + RULES.markdown()


if __name__ == "__main__":
    print(operator_table(), end="")
