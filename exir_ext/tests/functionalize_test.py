"""Tests that functionalizing keeps a model's results and side effects, and retraces only if it must."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.export import ExportedProgram

from ptekit.exir_ext.graph.functionalize import functionalize
from ptekit.exir_ext.graph.operators import mutates
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function, export, randn


def through_view(x):
    y = x * 2
    y[0].relu_()
    return y


def with_earlier_view(x):
    y = x * 2
    row = y[0]
    y.relu_()
    return row


def through_dropout(x):
    y = x * 2
    F.dropout(y, training=False).relu_()
    return y


def through_type_as(x):
    y = x * 2
    y.type_as(x).relu_()
    return y


def under_no_grad(x):
    with torch.no_grad():
        return (x * 2).relu_()


@pytest.mark.parametrize(
    "function",
    [
        *(through_view, with_earlier_view, through_dropout, through_type_as, under_no_grad),
        lambda x: x.relu_() + 1,
        lambda x: (x * 2).half().add_(x),
        lambda x: (x * 2).add_(x, alpha=3).relu_(),
    ],
)
def test_results_and_side_effects_match_eager_mode(function):
    x, ours, eagers = (copy.deepcopy(randn(3, 4)) for _ in range(3))
    program = export(Function(function), x)
    functionalize(program)
    assert not any(map(mutates, program.graph.nodes))
    assert_close([program.module()(ours), ours], [function(eagers), eagers], tolerance=0)


def test_writes_to_fresh_tensors_need_no_retrace(monkeypatch):
    program = export(
        Function(lambda x: F.dropout((x * 2).add_(x).relu_(), training=False, inplace=True)), randn(3)
    )
    monkeypatch.delattr(ExportedProgram, "run_decompositions")
    functionalize(program)
    assert program.dialect == "ATEN"
