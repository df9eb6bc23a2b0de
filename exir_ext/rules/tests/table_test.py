"""One table of rules gives the lowering, the verdicts and the documentation."""

import pytest
import torch

from ptekit.exir_ext.backend import Verdict
from ptekit.exir_ext.graph import arguments
from ptekit.exir_ext.rules import Condition, Refusal, RuleTable

aten = torch.ops.aten
RULES = RuleTable(no_rule="there is no such kernel")
UNSCALED = Condition("it scales an operand")


@RULES.lowers(aten.add.Tensor, aten.mul.Tensor, given=[UNSCALED])
def binary(prefix, *, op, alpha=1):
    UNSCALED.require(alpha == 1)
    return f"{prefix}{op}"


@RULES.verdict_by_trial
def verdict(node, constants, options):
    return Verdict(True, RULES.lower(node, "lowered ", **arguments(node)))


def call(op, **kwargs):
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    return graph.call_function(op, (x, x), kwargs)


def test_the_verdict_is_a_trial_of_the_rule():
    assert verdict(call(aten.mul.Tensor), {}, None) == Verdict(True, "lowered aten.mul.Tensor")
    assert verdict(call(aten.add.Tensor, alpha=2), {}, None) == Verdict(False, UNSCALED.reason)
    assert verdict(call(aten.div.Tensor), {}, None) == Verdict(False, RULES.no_rule)
    with pytest.raises(Refusal, match=RULES.no_rule):
        RULES.lower(call(aten.div.Tensor), "")


def test_operators_with_the_same_conditions_share_a_row():
    assert RULES.markdown().splitlines()[2:] == ["| table_test | `add`, `mul` | it scales an operand |"]


def test_a_rule_for_no_particular_overload_is_an_error():
    with pytest.raises(TypeError, match=r"such as aten\.sigmoid\.default"):
        RULES.lowers(aten.sigmoid)
