"""Local rewrites of the typed graph: one driver, and the rules that it applies.

A rule matches a pattern of calls, checks it, and drafts replacement calls off to the side. The driver commits
the draft only if it passes every guard, so a rule that says nothing about dynamic sizes, state, tied or
quantized weights, the target's limits or cost is safe with all of them.

Start with `rule.py` to write a rule, and with `driver.py` to see how rules are applied.
"""
