"""Integers are exact. A backend that has 32 bits gets only the calls that are shown or checked to fit."""

import pytest
import torch
from torch import nn

import ptekit
from ptekit.exir_ext.program.runtime import CallRejected
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.flows import by_lower, by_to_backend, by_transform_and_lower
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.runners import loaded_on, on_each_runner, real_runtime

IDS = torch.tensor([50256, 45000, 318])
SMALL = torch.tensor([1, 2, 3])
MILLISECONDS = torch.tensor([1_767_000_000_000, 5, -7])


def hashed(ids):
    return (ids[:-1] * 50257 + ids[1:]) % 1000


# Each case has a function, the example input, and another input.
WIDE = {
    "a hash": (hashed, IDS, IDS * 1000),
    "a hash of a small example": (hashed, SMALL, IDS),
    "a hash of int32": (lambda ids: hashed(ids.long()), SMALL.int(), IDS.int()),
    "a time": (lambda ms: ms.float() / 1000, MILLISECONDS, MILLISECONDS * 3),
    "a comparison": (lambda ms: (ms > 6).float(), MILLISECONDS, -MILLISECONDS),
    "a sum": (lambda x: x.sum() + x.cumsum(0), torch.full((3,), 2**30), MILLISECONDS),
    "a product": (lambda x: x * x, IDS, IDS * 1000),
    "a power": (lambda x: x**3, SMALL, IDS),
    "floats made integers": (lambda x: (x * 1e12).long() % 7, torch.tensor([0.5, 3.0]), randn(2)),
    "a large constant": (lambda x: (x > 0).long() * 2**40, randn(3), -randn(3)),
    "a copy": (torch.clone, SMALL, MILLISECONDS),
}


@on_each_runner
@pytest.mark.parametrize("name", WIDE)
def test_what_may_not_fit_is_exact(name, run):
    function, example, other = WIDE[name]
    lowered = ptekit.lower(Function(function), (example,))
    assert lowered.report.approximations == []
    assert_matches_eager(run, lowered.buffer, Function(function), [example], [other])


@on_each_runner
@pytest.mark.parametrize("flow", [by_lower, by_transform_and_lower])
def test_a_hash_in_each_flow_that_may_edit_the_graph(flow, run):
    buffer, report = flow(export(Function(hashed), IDS))
    assert "may not fit 32 bits" in report.cpu_operators[0].reason
    assert run(buffer, [[IDS]])[0][0].tolist() == [792, 318]


def test_a_hash_is_refused_where_the_cpu_kernel_cannot_be_corrected():
    with pytest.raises(ptekit.PtekitError, match=r"aten\.remainder.*to_edge_transform_and_lower"):
        by_to_backend(export(Function(hashed), IDS))


def test_a_remainder_that_cannot_be_negative_needs_no_correction():
    model = Function(lambda x: x + torch.arange(x.shape[0]) % 3)
    buffer, _ = by_to_backend(export(model, randn(7), dynamic=[{0: 9}]), operator_allowlist=[])
    assert_matches_eager(real_runtime, buffer, model, [randn(5)])


@on_each_runner
def test_what_follows_a_hash_returns_to_the_gpu(run):
    model = seeded(Function(lambda m, ids: m.table(hashed(ids)).tanh(), table=nn.Embedding(1000, 4)))
    lowered = ptekit.lower(model, (IDS,))
    assert (list(lowered.report.partitions[0].operators), lowered.report.checks) == (
        ["aten.embedding.default", "aten.tanh.default"],
        [],
    )
    assert_matches_eager(run, lowered.buffer, model, [IDS * 7])


@on_each_runner
@pytest.mark.parametrize(
    ("function", "example", "valid", "invalid"),
    [
        (lambda ms: ms.float() / 1000, SMALL, SMALL * -(2**29), MILLISECONDS),
        (lambda x: x * 1000 + 1, SMALL, SMALL * 500_000, SMALL * 1_000_000),
        (lambda x: x.cumsum(0) * x * (x > 0), SMALL.clamp(max=1), SMALL * 100, IDS),
        (lambda x: (x * 10).long() + 1, randn(3), randn(3) * 1e6, randn(3) * 1e12),
    ],
)
def test_what_is_assumed_to_fit_is_checked(function, example, valid, invalid, run):
    with loaded_on(run, ptekit.lower(Function(function), (example,), require_full=True).buffer) as call:
        assert_close(call(valid), function(valid))
        with pytest.raises(CallRejected):
            call(invalid)


@on_each_runner
def test_state_that_grows_fast_is_exact(run):
    def make():
        return Function(lambda m, x: m.seed.mul_(31).add_(x) % 1000, seed=torch.ones(3, dtype=torch.int64))

    assert_matches_eager(run, ptekit.lower(make(), (SMALL,)).buffer, make(), *[[SMALL]] * 10)


@on_each_runner
def test_a_counter_that_starts_near_the_end_of_32_bits_goes_past_it(run):
    def make():
        return Function(lambda m, x: m.count.add_(1) // 2, count=torch.tensor([2**31 - 5]))

    assert_matches_eager(run, ptekit.lower(make(), (SMALL,)).buffer, make(), *[[SMALL]] * 10)


@on_each_runner
def test_a_counter_with_room_to_grow_stays_in_the_delegate(run):
    model = Function(lambda m, x: x * m.count.add_(1), count=torch.tensor([2**30 - 3]))
    lowered = ptekit.lower(model, (randn(3),), require_full=True)
    assert lowered.report.transfers == []
    assert "each element of count is from" in lowered.report.checks[0].requirement
    assert_matches_eager(run, lowered.buffer, model, [randn(3)], [randn(3)])
