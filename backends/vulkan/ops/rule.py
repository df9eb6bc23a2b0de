"""The table of rules.

A rule takes the builder, then the operator's arguments in order, defaults filled in. By keyword it may ask
for the `node`, its `op`, and PyTorch's `dtype` and `shape` for its first result, or else its `size`.
"""

from ptekit.exir_ext.rules import RuleTable

RULES = RuleTable(no_rule="the Vulkan backend has no lowering for it")
CONDITIONS = RULES.conditions
lowers = RULES.lowers
