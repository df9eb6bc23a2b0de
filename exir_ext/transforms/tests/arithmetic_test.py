import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ptekit.exir_ext.transforms import addmm_to_linear, mean_to_sum_div, remove_local_scalar_dense
from ptekit.exir_ext.transforms.tests.harness import (
    count,
    dialects,
    in_each_dialect,
    seeded_property,
    transformed,
)
from ptekit.tests.support.models import Function, randn

TRANSPOSES = [torch.t, lambda w: w.permute(-1, 0), lambda w: w.transpose(1, 0), lambda w: w.T]


@seeded_property
@given(
    sizes=st.tuples(*[st.integers(1, 5)] * 3),
    transpose=st.sampled_from(TRANSPOSES),
    has_bias=st.booleans(),
    dialect=dialects,
)
def test_matmuls_become_linear(sizes, transpose, has_bias, dialect):
    rows, inner, columns = sizes
    model = Function(lambda b, x, w: torch.addmm(b, x, transpose(w)) if has_bias else x.mm(transpose(w)))
    inputs = randn(columns), randn(rows, inner), randn(columns, inner, seed=1)
    assert count(transformed(addmm_to_linear, model, *inputs, dialect=dialect)) == {"linear": 1}


@in_each_dialect
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda b, x, w: torch.addmm(b, x, w.t(), alpha=2, beta=0.5), id="factors"),
        pytest.param(lambda b, x, w: torch.addmm(b, x, w.permute(0, 1)), id="no transpose"),
        pytest.param(lambda b, x, w: torch.addmm(b, x, w.transpose(1, -1)), id="an axis with itself"),
        pytest.param(lambda b, x, w: torch.addmm(b[:, None], x, w.t()), id="a bias per row"),
    ],
)
def test_addmm_stays(function, dialect):
    inputs = randn(3), randn(3, 3), randn(3, 3, seed=1)
    assert "linear" not in count(transformed(addmm_to_linear, Function(function), *inputs, dialect=dialect))


@seeded_property
@given(data=st.data(), shape=st.lists(st.integers(1, 4), min_size=1, max_size=4), dialect=dialects)
def test_mean_over_any_axes(data, shape, dialect):
    axes = data.draw(
        st.lists(st.integers(-len(shape), len(shape) - 1), unique_by=lambda axis: axis % len(shape))
    )
    keepdim = data.draw(st.booleans())
    model = Function(lambda x: x.mean(axes, keepdim))
    assert count(transformed(mean_to_sum_div, model, randn(*shape), dialect=dialect)) == {"sum": 1, "div": 1}


@in_each_dialect
@pytest.mark.parametrize(
    ("function", "x"),
    [
        pytest.param(lambda x: x.mean(dim=None), randn(3, 5), id="dim=None"),
        pytest.param(lambda x: x.mean(dim=[], keepdim=True), randn(3, 5), id="dim=[]"),
        pytest.param(lambda x: x.mean(), randn(3, 5), id="scalar result"),
        pytest.param(lambda x: x.mean(0), randn(), id="scalar input"),
        pytest.param(lambda x: x.mean(1, dtype=torch.float64), randn(3, 5), id="dtype"),
        pytest.param(lambda x: x.mean(dtype=torch.float32), torch.arange(6), id="integers"),
        pytest.param(lambda x: x.mean(), torch.full((4096,), 20.0).half(), id="float16 overflow"),
    ],
)
def test_mean(function, x, dialect):
    assert "mean" not in count(transformed(mean_to_sum_div, Function(function), x, dialect=dialect))


@in_each_dialect
def test_mean_over_dynamic_axes(dialect):
    model, smaller = Function(lambda x: x.mean((0, -1, 1))), [(randn(2, 3, 4),)]
    program = transformed(
        mean_to_sum_div, model, randn(5, 3, 6), dialect=dialect, dynamic=[{0: 5, 2: 6}], also=smaller
    )
    assert "mean" not in count(program)


@seeded_property
@given(
    operation=st.sampled_from([torch.add, torch.sub, torch.mul, torch.div]),
    shape=st.sampled_from([(), (1,), (1, 1, 1)]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.int64]),
)
def test_arithmetic_reads_the_tensor_and_not_its_item(operation, shape, dtype):
    model, number = Function(lambda x, t: operation(x, t.item())), torch.full(shape, 3, dtype=dtype)
    program = transformed(
        remove_local_scalar_dense, model, randn(2, 3), number, also=[(randn(2, 3), number + 2)]
    )
    assert not count(program).keys() & {"item", "_local_scalar_dense"}


@pytest.mark.parametrize(
    ("function", "x", "number"),
    [
        pytest.param(lambda x, t: x * t.item(), torch.arange(3), torch.tensor(0.5).double(), id="promotion"),
        pytest.param(
            lambda x, t: x + torch.full((3,), t.item()), randn(3), torch.tensor(2.0), id="needs a number"
        ),
    ],
)
def test_item_stays(function, x, number):
    program = transformed(remove_local_scalar_dense, Function(function), x, number)
    assert count(program).keys() & {"item", "_local_scalar_dense"}
