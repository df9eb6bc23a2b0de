"""Tests the transforms that change which tensors share memory."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.transforms import (
    apply_transforms,
    drop_dead_code,
    fuse_views,
    remove_auto_functionalized,
    remove_clones,
)
from ptekit.exir_ext.transforms.tests.harness import (
    calls,
    count,
    dialects,
    in_each_dialect,
    seeded_property,
    transformed,
)
from ptekit.tests.support.models import Function, export, randn


def chain(steps):
    def function(x):
        for step in steps:
            x = step(x)
        return x

    return function


STEPS = [torch.clone, torch.sin, torch.t, lambda x: x.clone().relu_(), lambda x: x.clone().add_(1) * x]


@seeded_property
@given(steps=st.lists(st.sampled_from(STEPS), max_size=5), dialect=dialects)
def test_clones_go_and_inputs_stay_untouched(steps, dialect):
    model = Function(lambda x: chain(steps)(x.clone()).cos() + x)
    assert "clone" not in count(transformed(remove_clones, model, randn(3, 3), dialect=dialect))


@in_each_dialect
@pytest.mark.parametrize(
    "function",
    [lambda x: (x.clone(),), lambda x: (x.clone().clone().view(-1),), lambda x: (y := x * 2, y.clone())],
)
def test_outputs_share_no_memory(function, dialect):
    x = randn(2, 3)
    outputs = transformed(remove_clones, Function(function), x, dialect=dialect).module()(x)
    assert len({tensor.data_ptr() for tensor in (x, *outputs)}) == len(outputs) + 1


def test_a_clone_that_changes_strides_stays():
    model = Function(lambda x: x.t().clone(memory_format=torch.contiguous_format).view(-1) + 1)
    assert count(transformed(remove_clones, model, randn(2, 3)))["clone"] == 1


RESHAPES = [
    lambda x: x.reshape(-1),
    lambda x: x.reshape(2, -1, 3),
    lambda x: x.unsqueeze(-1),
    lambda x: x.squeeze(),
    lambda x: x.flatten(-2) if x.dim() > 1 else x[None],
]


@seeded_property
@given(steps=st.lists(st.sampled_from(RESHAPES), min_size=2, max_size=5), dialect=dialects)
def test_a_chain_of_views_becomes_one(steps, dialect):
    program = transformed(
        fuse_views, Function(lambda x: chain(steps)(x).sin()), randn(4, 1, 6), dialect=dialect
    )
    assert len(calls(program)) <= 2


@in_each_dialect
def test_views_of_a_channels_last_tensor_record_their_true_strides(dialect):
    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    model = Function(lambda x: x.view(2, 3, 20).view(2, 3, 5, 4))
    program = transformed(fuse_views, model, x, dialect=dialect)
    assert calls(program)[-1].meta["val"].dim_order() == program.module()(x).dim_order()


@in_each_dialect
def test_views_with_dynamic_sizes(dialect):
    model = Function(lambda x: x.view(x.shape[0], 2, 3).flatten(0, 1).unsqueeze(0) + 1)
    program = transformed(
        fuse_views, model, randn(5, 6), dialect=dialect, dynamic=[{0: 5}], also=[(randn(2, 6),)]
    )
    assert count(program)["view"] == 1
    assert "unsqueeze" not in count(program)


@torch.library.custom_op("ptekit_test::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    total.add_(x)
    return total.sum()


accumulate.register_fake(lambda total, x: total.new_empty(()))


def on_buffer(m, x):
    return accumulate(m.total, x) + m.total


def on_fresh_tensor(m, x):
    return accumulate(y := x * 2, x) + y


def on_slice(m, x):
    return accumulate((y := x * 2)[1], x[0]) + y


def on_copy_of_input(m, x):
    return accumulate(y := x.clone(), m.total) + y + x


WRITERS = [on_buffer, on_fresh_tensor, on_slice, on_copy_of_input]


@seeded_property
@given(writers=st.lists(st.sampled_from(WRITERS), min_size=1, max_size=3), without_clones=st.booleans())
def test_wrapped_calls_are_made_directly(writers, without_clones):
    def function(m, x):
        for writer in writers:
            x = writer(m, x) / 4
        return x

    # With the model's own clones gone, the wrapper is all that protects an input.
    transforms = [remove_clones] * without_clones + [remove_auto_functionalized]
    model = Function(function, total=randn(2, 3, seed=1))
    program = transformed(lambda program: apply_transforms(program, transforms), model, randn(2, 3))
    assert count(program)["accumulate"] == len(writers)
    assert not any("auto_functionalized" in name for name in count(program))


@in_each_dialect
def test_a_buffer_is_written_without_a_copy(dialect):
    model = Function(on_buffer, total=randn(2, 3, seed=1))
    program = transformed(remove_auto_functionalized, model, randn(2, 3), dialect=dialect)
    assert count(program) == {"accumulate": 1, "add": 1}


def test_no_transform_follows_one_that_writes_in_place():
    program = export(Function(on_buffer, total=randn(2, 3)), randn(2, 3))
    with pytest.raises(PtekitError, match="drop_dead_code needs a functional graph"):
        apply_transforms(program, [remove_auto_functionalized, drop_dead_code])
