"""Each branch of `torch.cond` is delegated, and only the chosen one runs."""

import copy

import pytest
import torch
from torch import nn

import ptekit
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.runners import loaded_on, on_each_runner, real_runtime

X = randn(10, 64)
# Each predicate is true in some calls, and false in others.
CALLS = [(X, torch.tensor(flags)) for flags in ([1, 1], [0, 1], [1, 0], [0, 0], [1, 1])]
EVERYWHERE = {"keep_small_partitions": True}


def with_layers(function):
    layers = {"first": nn.Linear(64, 64), "second": nn.Linear(64, 64), "table": nn.Embedding(4, 64)}
    return seeded(Function(function, total=torch.zeros(10, 64), **layers))


def shared(m, x, flags):
    return torch.cond(
        flags[0] > 0, lambda y: m.second(y).relu(), lambda y: m.second(m.first(y)), (m.first(x),)
    )


def nested(m, x, flags):
    def inner(y):
        return torch.cond(flags[1] > 0, m.first, lambda z: m.second(z).tanh(), (m.second(y),)) * 2

    return torch.cond(flags[0] > 0, inner, lambda y: y.clone(), (x,))


def in_a_row(m, x, flags):
    one = torch.cond(
        flags[0] > 0, lambda y: m.first(y).atan(), lambda y: y.view(-1).atan().view(10, 64), (x,)
    )
    other = torch.cond(flags[1] > 0, lambda y: m.second(y)[:3].sin(), lambda y: y.atan() * 2, (x,))
    return one.view(-1), m.first(other)


def after_a_mask(m, x, flags):
    return torch.cond(flags[0] > 0, m.first, m.second, (x[x[:, 0] * flags[1] > 0],))


def with_state(m, x, flags):
    m.total.add_(x)
    return torch.cond(flags[0] > 0, m.first, lambda y: x.sin(), (m.total * 2,))


@on_each_runner
@pytest.mark.parametrize("function", [shared, nested, in_a_row, after_a_mask, with_state])
def test_branches_are_delegated(function, run):
    model = with_layers(function)
    lowered = ptekit.lower(model, CALLS[0], options=EVERYWHERE)
    assert "aten::addmm" not in cpu_kernels(lowered.buffer)
    assert_matches_eager(run, lowered.buffer, copy.deepcopy(model), *CALLS, tolerance=1e-4)


@on_each_runner
def test_a_predicate_on_a_size(run):
    model = with_layers(lambda m, x: torch.cond(x.shape[0] > 4, m.first, m.second, (x,)))
    lowered = ptekit.lower(export(model, X, dynamic=[{0: 12}]))
    assert len(lowered.report.partitions) == 2
    assert_matches_eager(run, lowered.buffer, model, [X], [X[:3]], tolerance=1e-4)


@on_each_runner
def test_an_index_is_checked_only_in_the_branch_that_runs(run):
    model = with_layers(
        lambda m, x, ids: torch.cond(ids[0] < 5, lambda y: y + m.table(ids[0]), m.first, (x,))
    )
    lowered = ptekit.lower(model, CALLS[0], options=EVERYWHERE)
    with loaded_on(run, lowered.buffer) as call, torch.no_grad():
        for ids in (torch.tensor([3, 0]), torch.tensor([9, 0])):
            assert_close(call(X, ids), model(X, ids), 1e-4)
        with pytest.raises(CallRejected):
            call(X, torch.tensor([4, 0]))


def test_weights_in_branches_are_quantized_and_stored_once(tmp_path):
    model = with_layers(shared)
    weight_bytes = 2 * model.first.weight.nbytes
    assert weight_bytes < len(ptekit.lower(model, CALLS[0], options=EVERYWHERE).buffer) < 1.4 * weight_bytes
    lowered = ptekit.lower(model, CALLS[0], quantize="int8", options=EVERYWHERE)
    assert [weight.encoding for weight in lowered.report.weights] == ["int8", "int8"]
    lowered.save(tmp_path / "m.pte")
    result = ptekit.verify(tmp_path / "m.pte", model, CALLS[0])
    assert result.passed and result.quantization


def test_xnnpack_takes_branches_too():
    model = with_layers(nested)
    lowered = ptekit.lower(model, CALLS[0], backend="xnnpack")
    assert "aten::addmm" not in cpu_kernels(lowered.buffer)
    assert_matches_eager(real_runtime, lowered.buffer, model, *CALLS, tolerance=1e-4)


def test_verify_tries_both_branches_or_says_so(tmp_path):
    def gated(m, x):
        rarely = torch.cond(x.abs().max() < 0.5, m.first, torch.sin, (x,))
        return torch.cond(x.abs().min() < 0, torch.cos, torch.tanh, (rarely,))

    model = with_layers(gated)
    ptekit.lower(model, (X,)).save(tmp_path / "m.pte")
    with torch.no_grad():
        model.first.bias += 1
    result = ptekit.verify(tmp_path / "m.pte", model, (X,))
    assert not result.passed
    (note,) = [note for note in result.unchecked if "torch.cond" in note]
    assert note.startswith("the true branch of torch.cond at branches_test.py:")

    # Each copy of a result reads both branches.
    steps = ptekit.inspect(tmp_path / "m.pte").methods[0].steps
    assert [len(step.reads) for step in steps if "clone_dim_order" in step.name] == [2, 2]


@on_each_runner
@pytest.mark.parametrize(
    "other", [lambda y: y.repeat(2, 1), lambda y: y.sum(0).repeat(5, 1)], ids=["2n", "5"]
)
def test_branches_that_differ_in_a_dynamic_size(other, run):
    model = Function(lambda x, flags: torch.cond(flags[0] > 0, torch.sin, other, (x,)) * 2)
    rows = torch.export.Dim("rows", min=1, max=10)
    lowered = ptekit.lower(model, (X[:4], CALLS[0][1]), dynamic_shapes=(({0: rows}, None),))
    calls = [(X[:count], flags) for count in (1, 10) for _, flags in CALLS[:2]]
    assert_matches_eager(run, lowered.buffer, model, *calls, tolerance=1e-4)


def test_a_spectrum_in_a_branch_is_split_for_xnnpack_too():
    model = Function(
        lambda x, flags: torch.cond(flags[0] > 0, torch.sin, lambda y: torch.fft.fft(y).abs(), (x,))
    )
    lowered = ptekit.lower(model, CALLS[0], backend="xnnpack")
    assert_matches_eager(real_runtime, lowered.buffer, model, *CALLS[:2], tolerance=1e-4)


@pytest.mark.parametrize(("branch", "cause"), [(lambda y: y, "aliasing"), (lambda y: y.sum(0), "same dim")])
def test_a_branch_that_cannot_be_traced_gets_its_cause(branch, cause):
    model = Function(lambda x, flags: torch.cond(flags[0] > 0, branch, torch.sin, (x,)))
    with pytest.raises(
        ptekit.PtekitError, match=rf"{cause}.*\n  at .*branches_test\.py:\d+.*\n.*new tensors"
    ):
        ptekit.lower(model, CALLS[0])
