import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.transforms import (
    Transform,
    apply_transforms,
    drop_dead_code,
    fold_constant_sizes,
    fold_constants,
)
from ptekit.exir_ext.transforms.tests.harness import (
    count,
    dialects,
    in_each_dialect,
    seeded_property,
    transformed,
)
from ptekit.tests.support.models import Function, export, randn

STEPS = [
    torch.t,
    torch.triu,
    lambda w: w * 2 + torch.arange(3),
    lambda w: w.sort(0).values,
    lambda w: w[:1].expand(3, 3),
    lambda w: w.clone().mul_(3),
    lambda w: torch.cat(w.split([1, 2])[::-1]),
]


@seeded_property
@given(steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), dialect=dialects)
def test_only_what_depends_on_the_input_is_left(steps, dialect):
    def function(m, x):
        weight = m.weight
        for step in steps:
            weight = step(weight)
        return x + weight

    model = Function(function, weight=nn.Parameter(randn(3, 3, seed=1)))
    program = transformed(lambda p: drop_dead_code(fold_constants(p)), model, randn(3, 3), dialect=dialect)
    assert count(program) == {"add": 1}
    assert len(program.state_dict) + len(program.constants) == 1


@in_each_dialect
def test_a_mutated_buffer_is_no_constant(dialect):
    model = Function(lambda m, x: x + m.steps.add_(1).sin(), steps=torch.full((3,), 5.0))
    assert count(transformed(fold_constants, model, randn(3), dialect=dialect))["sin"] == 1


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x: x + torch.rand(3), "rand"),
        (lambda x: x + torch.empty(3), "empty"),
        (lambda x: x + torch.ones(1_000_000, 3), "ones"),
    ],
)
def test_left_unfolded(function, kept):
    assert count(fold_constants(export(Function(function), randn(3))))[kept] == 1


@pytest.mark.parametrize(
    ("flags", "other", "kept"),
    [([True] * 3, 3, 0), ([False] * 3, 3, 0), ([True, False, True], 3, 1), ([False] * 3, 1, 1)],
    ids=["all true", "all false", "mixed", "broadcast"],
)
def test_a_where_with_a_uniform_condition_is_its_branch(flags, other, kept):
    model = Function(
        lambda m, x: torch.where(m.flags, x.sin(), x[:other].cos()) + 1, flags=torch.tensor(flags)
    )
    assert count(transformed(fold_constants, model, randn(3)))["where"] == kept


@pytest.mark.parametrize(("rows", "is_folded"), [(1, True), (2, False)])
def test_a_slice_from_a_maximum_that_never_changes_is_static(rows, is_folded):
    def function(m, x):
        return x + m.table[torch.sym_max(rows - x.shape[0], 0) :].sum(0)

    model = Function(function, table=randn(rows, 3))
    program = transformed(fold_constant_sizes, model, randn(4, 3), dynamic=[{0: 8}], also=[(randn(1, 3),)])
    assert all(node.target is not torch.sym_max for node in program.graph.nodes) == is_folded


@seeded_property
@given(used=st.lists(st.booleans(), min_size=1, max_size=4))
def test_dead_calls_and_weights_go(used):
    def function(m, x, unused_input):
        results = [layer(x).sin() for layer in m.layers]
        m.steps.add_(1)
        return sum((result for result, is_used in zip(results, used, strict=True) if is_used), x)

    model = Function(function, layers=nn.ModuleList(nn.Linear(3, 3) for _ in used), steps=torch.zeros(1))
    program = transformed(drop_dead_code, model, randn(3), randn(2))
    assert count(program)["sin"] == sum(used)
    assert len(program.state_dict) == 2 * sum(used) + 1
    assert len(model.state_dict()) == 2 * len(used) + 1


def test_a_failure_names_the_transform():
    @Transform
    def divide_by_zero(editor):
        return 1 / 0

    with pytest.raises(PtekitError, match="transform divide_by_zero failed: ZeroDivisionError"):
        apply_transforms(export(nn.ReLU(), randn(3)), [drop_dead_code, divide_by_zero])
