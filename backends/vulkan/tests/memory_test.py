from itertools import combinations, product

from hypothesis import given, settings
from hypothesis import strategies as st

import ptekit
from ptekit.backends.vulkan.passes.allocation import Need, least_sizes, share_allocations, total_size
from ptekit.backends.vulkan.passes.memory import activation_bytes
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, randn
from ptekit.tests.support.payloads import vulkan_graphs
from ptekit.tests.support.runners import on_each_runner


def needs(most, longest):
    need = st.tuples(st.integers(-1, most), st.integers(0, longest), st.integers(1, 20))
    return st.lists(need, max_size=most).map(
        lambda drawn: sorted(Need(at, at + length, size) for at, length, size in drawn)
    )


def is_sound(needs, plan):
    pairs = combinations(zip(needs, plan, strict=True), 2)
    return all(one != other or early.last < late.first for (early, one), (late, other) in pairs)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(needs(most=60, longest=30))
def test_needs_that_overlap_never_share(needs):
    assert is_sound(needs, share_allocations(needs))


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(needs(most=6, longest=2))
def test_a_small_plan_is_the_best_with_that_many_allocations(needs):
    floor = least_sizes(needs)
    plans = (plan for plan in product(range(len(floor)), repeat=len(needs)) if is_sound(needs, plan))
    assert (
        sum(floor)
        <= total_size(needs, share_allocations(needs))
        <= min(total_size(needs, plan) for plan in plans)
    )


def test_the_search_beats_largest_first():
    # Largest first puts both ends together, and then needs two more allocations for the middle.
    chain = [Need(0, 1, 9), Need(1, 2, 7), Need(2, 3, 6), Need(3, 4, 8)]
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
