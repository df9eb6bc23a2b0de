"""The table of operators lists the reasons that rules really give."""

import sys

import pytest
import torch
import torch.nn.functional as F

from ptekit.backends.vulkan import BACKEND
from ptekit.backends.vulkan.operator_table import operator_table
from ptekit.backends.vulkan.ops import CONDITIONS, RULES
from ptekit.backends.vulkan.tests.operators_test import as_module
from ptekit.exir_ext import verdict
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.tests.support.models import export, randn

FAMILIES = {sys.modules[rule.__module__] for rule in RULES.values()}
IMAGE = randn(2, 3, 5, 5)

# An operator, and a call of it that is declined.
DECLINED = [
    (aten.clamp.default, lambda x: x.clamp(torch.nan, 1), IMAGE),
    (
        aten.batch_norm.default,
        lambda x: F.batch_norm(x, x[0, :, 0, 0].clone(), x[0, :, 0, 1].abs(), training=True),
        IMAGE,
    ),
    (aten.conv2d.default, lambda x: F.conv2d(x, x), IMAGE),
    (aten.pow.Tensor_Scalar, lambda x: x**65, IMAGE.long()),
    (aten.rms_norm.default, lambda x: F.rms_norm(x, (5, 5)), IMAGE),
    (aten.index_put.default, lambda x: x.index_put((x > 0,), x.flatten()[:2]), torch.tensor([1.0, -1, 2])),
    (
        aten.scaled_dot_product_attention.default,
        lambda x: F.scaled_dot_product_attention(x, x[:1], x[:1]),
        IMAGE,
    ),
]


@pytest.mark.parametrize(("op", "model", "x"), DECLINED)
def test_the_reason_given_is_in_the_operators_row(op, model, x):
    program = export(as_module(model), x)
    (node,) = (node for node in program.graph.nodes if aten_op(node) is op)
    weights = {weight: None for weight in program.graph.nodes if weight.name.startswith("p_")}
    reason = BACKEND.verdict(node, weights, BACKEND.options()).reason
    assert reason in [condition.reason for condition in CONDITIONS[op]]
    name = f"`{op.overloadpacket.__name__}`"
    assert any(name in row and reason in row for row in operator_table().splitlines())


@pytest.mark.parametrize("family", sorted(FAMILIES, key=str), ids=lambda family: family.__name__)
def test_a_family_has_no_condition_that_the_table_lacks(family):
    listed = {condition for conditions in CONDITIONS.values() for condition in conditions}
    assert {value for value in vars(family).values() if isinstance(value, verdict.Condition)} <= listed
    assert verdict.require not in vars(family).values()
