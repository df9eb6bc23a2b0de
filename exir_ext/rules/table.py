"""The table of a backend's lowering rules."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch._ops import OpOverloadPacket
from torch.fx import Node

from ptekit.exir_ext.graph.operators import aten_op
from ptekit.exir_ext.verdict import Condition, Refusal, Verdict, VerdictFunction, require

Rule = TypeVar("Rule", bound=Callable[..., Any])


class RuleTable(dict[Any, Callable[..., Any]]):
    """Maps each ATen operator to the function that lowers it, or that raises a Refusal.

    `build` and the verdict run the same rules, so the backend accepts exactly what it can compile.
    """

    def __init__(self, no_rule: str) -> None:
        super().__init__()
        # The reason for refusing an operator that is not in the table.
        self.no_rule = no_rule
        # The conditions of each operator's rule, for the documentation.
        self.conditions: dict[Any, Sequence[Condition]] = {}

    def lowers(self, *ops: Any, given: Sequence[Condition] = ()) -> Callable[[Rule], Rule]:
        """Returns a decorator that registers a rule, with the conditions that it and its helpers have."""
        for op in ops:
            # No node calls a packet, so its rule would never run.
            if isinstance(op, OpOverloadPacket):
                raise TypeError(f"a rule needs an overload of {op}, such as {op}.{op.overloads()[0]}")

        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(ops, rule))
            self.conditions.update(dict.fromkeys(ops, given))
            return rule

        return register

    def lower(self, node: Node, /, *args: Any, **offered: Any) -> Any:
        """Calls a node's rule with `args`, and returns its result. Raises a Refusal if there is no rule.

        The rule gets only the keywords that it declares as keyword-only, from `offered`, `node` and `op`. So
        rules can call each other as plain functions.
        """
        op = aten_op(node)
        require(op in self, self.no_rule)
        offered = {"node": node, "op": op, **offered}
        return self[op](*args, **{name: offered[name] for name in _keywords(self[op]) if name in offered})

    def verdict_by_trial(self, trial: VerdictFunction) -> VerdictFunction:
        """Decorates a function that lowers one node on trial, and returns the verdict that accepts it.

        A Refusal from it, or an operator with no rule, gives a verdict that refuses the node for that reason.
        """

        @wraps(trial)
        def verdict(node: Node, constants: Mapping[Node, torch.Tensor], options: Any) -> Verdict:
            try:
                require(aten_op(node) in self, self.no_rule)
                return trial(node, constants, options)
            except Refusal as refusal:
                return Verdict(False, str(refusal))

        return verdict

    def markdown(self) -> str:
        """Returns a table of the operators and their conditions. A rule's family is the name of its file."""
        # Operators with the same conditions share a row.
        rows: dict[tuple[str, str], set[str]] = defaultdict(set)
        for op, rule in self.items():
            family = rule.__module__.rpartition(".")[2]
            reasons = "; ".join(condition.reason for condition in self.conditions.get(op, ()))
            rows[family, reasons].add(getattr(op, "overloadpacket", op).__name__)
        lines = ["| Family | Operators | Declined with the reason |", "|---|---|---|"]
        for (family, reasons), operators in sorted(rows.items()):
            names = ", ".join(f"`{name}`" for name in sorted(operators))
            lines.append(f"| {family} | {names} | {reasons} |")
        return "".join(f"{line}\n" for line in lines)


@cache
def _keywords(rule: Callable[..., Any]) -> list[str]:
    return inspect.getfullargspec(rule).kwonlyargs
