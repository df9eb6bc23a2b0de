"""The memory planner and the scheduler keep allocations small, and never share one unsafely."""

from itertools import combinations, product

from hypothesis import given, settings
from hypothesis import strategies as st

import ptekit
from ptekit.backends.vulkan.passes.allocation import Request, lower_bounds, share_allocations, total_size
from ptekit.backends.vulkan.passes.memory import activation_bytes
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, randn
from ptekit.tests.support.payloads import vulkan_graphs
from ptekit.tests.support.runners import on_each_runner


def requests(most, longest):
    request = st.tuples(st.integers(-1, most), st.integers(0, longest), st.integers(1, 20))
    return st.lists(request, max_size=most).map(
        lambda drawn: sorted(Request(at, at + length, size) for at, length, size in drawn)
    )


def is_sound(requests, plan):
    pairs = combinations(zip(requests, plan, strict=True), 2)
    return all(one != other or early.last < late.first for (early, one), (late, other) in pairs)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(requests(most=60, longest=30))
def test_requests_that_overlap_never_share(requests):
    assert is_sound(requests, share_allocations(requests))


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(requests(most=6, longest=2))
def test_a_small_plan_is_the_best_with_that_many_allocations(requests):
    bounds = lower_bounds(requests)
    plans = (plan for plan in product(range(len(bounds)), repeat=len(requests)) if is_sound(requests, plan))
    assert (
        sum(bounds)
        <= total_size(requests, share_allocations(requests))
        <= min(total_size(requests, plan) for plan in plans)
    )


def test_the_search_beats_largest_first():
    # Largest first puts both ends together, and then needs two more allocations for the middle.
    chain = [Request(0, 1, 9), Request(1, 2, 7), Request(2, 3, 6), Request(3, 4, 8)]
    assert total_size(chain, share_allocations(chain)) == 17 < total_size(chain, [0, 1, 2, 0])


@on_each_runner
def test_calls_wait_until_they_are_needed(run):
    def eager_for_branches(x):
        branches = [(x * scale).sin() for scale in range(2, 12)]
        return sum(branches[1:], branches[0])

    model, x = Function(eager_for_branches), randn(16, 16)
    buffer = ptekit.lower(model, (x,)).buffer
    assert_matches_eager(run, buffer, model, [x])
    assert activation_bytes(*vulkan_graphs(buffer)) == 4 * x.nbytes
