import pytest
import torch
import torch.nn.functional as F

from ptekit.exir_ext.offload import lazy_tensor, row_cache
from ptekit.exir_ext.offload.lazy_tensor import LazyTensor, linear
from ptekit.exir_ext.offload.mapped_files import Spill
from ptekit.exir_ext.offload.row_cache import caching_rows, exact_linear
from ptekit.tests.support.models import randn

VALUES = randn(600, 256).bfloat16()
X = randn(40, 256).flip(0)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def weight():
    return LazyTensor.of(VALUES.clone(), Spill())


@pytest.fixture
def computed(monkeypatch):
    """Lists the number of rows in each multiplication that is really made."""
    counts = []
    original = lazy_tensor.linear_in_blocks

    def counted(x, *others):
        counts.append(x.shape[:-1].numel())
        return original(x, *others)

    monkeypatch.setattr(lazy_tensor, "linear_in_blocks", counted)
    return counts


def assert_right(actual, x, values=VALUES, bias=None):
    torch.testing.assert_close(actual, F.linear(x, values.float(), bias), rtol=0, atol=2e-4, equal_nan=True)


def test_a_row_is_computed_once_in_whatever_call_it_comes(weight, computed):
    bias = randn(600)
    with caching_rows():
        for x in (X[:30], X[None, 20:], X.flip(0) * (1 + 1e-7), X[5], 0 * X[:1], 0 * X[:3]):
            assert_right(F.linear(x, weight, bias), x, bias=bias)
    assert computed == [30, 10, 1]
    F.linear(X, weight)
    assert computed[-1] == 40


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_a_small_change_to_any_one_element_is_seen(weight, computed, scale):
    row = X[:1] * scale
    changed = row + torch.eye(256) * 1e-4 * row.norm()
    with caching_rows():
        F.linear(row, weight)
        F.linear(changed, weight)
    assert computed == [1, 256]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_matches_no_other(weight, value):
    spoiled = X.clone()
    spoiled[3, 7] = value
    with caching_rows():
        for x in (spoiled, X, spoiled):
            assert_right(F.linear(x, weight), x)


def test_each_view_and_each_new_value_of_a_weight_has_its_own_results(weight):
    with caching_rows():
        assert_right(F.linear(X, weight[:300]), X, VALUES[:300])
        assert_right(F.linear(X, weight[300:]), X, VALUES[300:])
        for times in (1, 2):
            weight.neg_()
            assert_right(F.linear(X, weight[:300]), X, VALUES[:300] * (-1) ** times)


def test_a_caller_may_overwrite_its_result(weight):
    with caching_rows():
        F.linear(X[:2], weight).zero_()
        exact_linear(X[:2], weight).zero_()
        assert_right(F.linear(X[:2], weight), X[:2])


def test_calibration_gets_the_bits_that_it_would_compute(weight, computed):
    inputs = [X, X * (1 + 1e-6), X[:1]]
    expected = [linear(x, weight) for x in inputs]
    computed.clear()
    with caching_rows():
        F.linear(X, weight)
    assert all(map(torch.equal, [exact_linear(x, weight) for x in inputs], expected))
    assert computed == [40, 40, 1]


def test_a_layer_remembers_only_so_many_rows(weight, computed, monkeypatch):
    monkeypatch.setattr(row_cache, "_MOST_ROWS", 20)
    with caching_rows():
        for x in (X[:10], X, X):
            assert_right(F.linear(x, weight), x)
    assert computed == [10, 30, 30]
