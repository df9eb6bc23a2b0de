import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ptekit.exir_ext.graph.provenance import debug_handles, source_line
from ptekit.exir_ext.transforms import fold_batch_norm, fuse_conv_with_clamp
from ptekit.exir_ext.transforms.tests.harness import (
    calls,
    count,
    dialects,
    in_each_dialect,
    seeded_property,
    transformed,
)
from ptekit.tests.support.models import Function, randn, seeded

X = randn(2, 4, 5, 5)


def batch_norms(program):
    return sum(number for name, number in count(program).items() if "batch_norm" in name)


def with_conv_and_norm(function, **more):
    return seeded(Function(function, conv=nn.Conv2d(4, 4, 3), norm=nn.BatchNorm2d(4), **more))


@seeded_property
@given(
    rank=st.integers(1, 3),
    groups=st.integers(1, 3),
    per_group=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dialect=dialects,
)
def test_batch_norm_folds_into_any_convolution(rank, groups, per_group, flags, dialect):
    (inputs, outputs), (transposed, bias, affine) = (groups * size for size in per_group), flags
    conv = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(inputs, outputs, 2, groups=groups, bias=bias)
    model = seeded(nn.Sequential(conv, getattr(nn, f"BatchNorm{rank}d")(outputs, eps=0.1, affine=affine)))
    program = transformed(fold_batch_norm, model, randn(2, inputs, *[4] * rank), dialect=dialect)
    assert batch_norms(program) == 0


@in_each_dialect
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda m, x: m.norm(F.conv2d(x, m.conv.weight, x.mean((0, 2, 3)))), id="computed bias"),
        pytest.param(lambda m, x: m.norm(y := m.conv(x)) + y, id="second reader of the output"),
        pytest.param(lambda m, x: F.batch_norm(m.conv(x), None, None, training=True), id="batch statistics"),
        pytest.param(
            lambda m, x: (m.norm(m.conv(x)), m.norm.running_mean.add_(1))[0], id="mutated statistics"
        ),
    ],
)
def test_batch_norm_stays(function, dialect):
    assert batch_norms(transformed(fold_batch_norm, with_conv_and_norm(function), X, dialect=dialect)) == 1


@in_each_dialect
def test_batch_norm_stays_in_training_mode(dialect):
    model = with_conv_and_norm(lambda m, x: m.norm(m.conv(x))).train()
    assert batch_norms(transformed(fold_batch_norm, model, X, dialect=dialect)) == 1


def test_batch_norm_stays_after_an_unbatched_convolution():
    model = seeded(nn.Sequential(nn.Conv1d(4, 4, 2), nn.BatchNorm1d(4)))
    assert batch_norms(transformed(fold_batch_norm, model, randn(4, 5))) == 1


@in_each_dialect
def test_a_shared_weight_keeps_its_value_for_the_other_user(dialect):
    model = with_conv_and_norm(lambda m, x: m.norm(m.conv(x)) + m.conv(x * 2))
    assert batch_norms(transformed(fold_batch_norm, model, X, dialect=dialect)) == 0


CLAMPS = [
    F.relu,
    F.relu6,
    torch.relu_,
    lambda y: torch.ops.aten.hardtanh(y, -0.5),
    lambda y: torch.ops.aten.hardtanh(y, max_val=0.25, min_val=-2),
    lambda y: y.clamp(max=0.5),
    lambda y: y.clamp(1, -1),
]


@in_each_dialect
@pytest.mark.parametrize("clamp", CLAMPS)
def test_clamp_fuses(clamp, dialect):
    model = with_conv_and_norm(lambda m, x: clamp(m.conv(x)))
    program = transformed(fuse_conv_with_clamp, model, X, dialect=dialect)
    (fused,) = calls(program)
    assert count(program) == {"conv_with_clamp": 1}
    assert len(debug_handles(fused)) == 2
    assert "convolution_test.py" in source_line(fused) or "models.py" in source_line(fused)


@seeded_property
@given(low=st.none() | st.floats(-2, 2), high=st.floats(-2, 2), stride=st.integers(1, 3), dialect=dialects)
def test_clamp_fuses_with_any_bounds(low, high, stride, dialect):
    model = seeded(nn.Sequential(nn.Conv1d(4, 3, 2, stride), Function(lambda y: y.clamp(low, high))))
    assert count(transformed(fuse_conv_with_clamp, model, randn(2, 4, 9), dialect=dialect)) == {
        "conv_with_clamp": 1
    }


@pytest.mark.parametrize(
    "function", [lambda m, x: (y := m.conv(x)).relu() + y, lambda m, x: m.conv(x).clamp(x[0, 0, 0, 0], None)]
)
def test_clamp_stays(function):
    assert "conv_with_clamp" not in count(transformed(fuse_conv_with_clamp, with_conv_and_norm(function), X))


def scaled_then_clamped(arithmetic, bias=True):
    constants = {"channels": randn(4, 1, 1), "row": randn(3), "wide": randn(1, 1, 1, 1, 1)}
    conv = nn.Conv2d(2, 4, 3, bias=bias)
    return seeded(Function(lambda m, x: arithmetic(m, m.conv(x)).relu(), conv=conv, **constants))


@in_each_dialect
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "arithmetic",
    [
        lambda m, y: y * m.channels + 0.5,
        lambda m, y: torch.sub(m.channels, y / 4.0, alpha=3),
        lambda m, y: torch.add(y, m.channels, alpha=-2) * 3.0,
    ],
)
def test_arithmetic_by_channel_is_folded_on_the_way_to_a_clamp(arithmetic, bias, dialect):
    model = scaled_then_clamped(arithmetic, bias)
    program = transformed(fuse_conv_with_clamp, model, randn(2, 2, 5, 5), dialect=dialect)
    assert count(program) == {"conv_with_clamp": 1}


@pytest.mark.parametrize(
    "arithmetic",
    [
        lambda m, y: y * m.row,
        lambda m, y: y * m.wide,
        lambda m, y: m.channels / y,
        lambda m, y: y * y,
        lambda m, y: y + y,
        lambda m, y: y * torch.inf,
        lambda m, y: y * m.channels.double(),
    ],
)
def test_other_arithmetic_keeps_a_clamp_apart(arithmetic):
    program = transformed(fuse_conv_with_clamp, scaled_then_clamped(arithmetic), randn(2, 2, 5, 5))
    assert "conv_with_clamp" not in count(program)
