"""The planners keep memory small and never share it unsafely, and the scheduler keeps dependencies."""

from dataclasses import dataclass
from itertools import combinations, pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptekit.exir_ext.memory import Lifetime, lifetimes, live_bytes, plan_arena, schedule, share_allocations
from ptekit.exir_ext.memory.allocations import lower_bounds, total_size


def requests(most, longest):
    request = st.tuples(st.integers(-1, most), st.integers(0, longest), st.integers(1, 20))
    return st.lists(request, max_size=most).map(
        lambda drawn: sorted(Lifetime(at, at + length, size) for at, length, size in drawn)
    )


def is_sound(requests, plan):
    pairs = combinations(zip(requests, plan, strict=True), 2)
    return all(one != other or not first.overlaps(second) for (first, one), (second, other) in pairs)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.one_of(requests(most=60, longest=30), requests(most=8, longest=2)).flatmap(st.permutations))
def test_requests_that_overlap_never_share_in_any_order(requests):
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
    chain = [Lifetime(0, 1, 9), Lifetime(1, 2, 7), Lifetime(2, 3, 6), Lifetime(3, 4, 8)]
    assert total_size(chain, share_allocations(chain)) == 17 < total_size(chain, [0, 1, 2, 0])


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(requests(most=30, longest=6), st.sampled_from([1, 4, 6]), st.randoms())
def test_an_arena_is_aligned_and_shares_no_live_byte(requests, alignment, random):
    random.shuffle(requests)
    arena = plan_arena(dict(enumerate(requests)), alignment)
    ranges = [range(arena.offsets[n], arena.offsets[n] + span.size) for n, span in enumerate(requests)]
    assert all(
        taken.start % alignment == 0 and 0 <= taken.start < taken.stop <= arena.size for taken in ranges
    )
    for (one, first), (other, second) in combinations(zip(requests, ranges, strict=True), 2):
        assert one.last < other.first or other.last < one.first or set(first).isdisjoint(second)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 100), min_size=2, max_size=30))
def test_a_chain_needs_only_its_two_largest_neighbours(sizes):
    arena = plan_arena({time: Lifetime(time, time + 1, size) for time, size in enumerate(sizes)})
    assert arena.size == max(map(sum, pairwise(sizes)))


def test_an_arena_takes_empty_values_and_refuses_a_bad_alignment():
    assert plan_arena({}).size == plan_arena({"empty": Lifetime(-1, -1, 0)}, 16).size == 0
    with pytest.raises(ValueError, match="alignment"):
        plan_arena({}, 0)


@dataclass(frozen=True)
class Step:
    """A step whose values are letters. A capital is ten times as large as any other."""

    read: str
    written: str

    def reads(self):
        return self.read

    def writes(self):
        return self.written


def size_of(letter):
    return 10 if letter.isupper() else 1


def peak_bytes(steps):
    return max(live_bytes(lifetimes(steps, size_of).values(), len(steps)))


def test_lifetimes_cover_inputs_outputs_and_second_writes_but_no_weight():
    spans = lifetimes([Step("xw", "A"), Step("x", "b"), Step("b", "A")], size_of, inputs="x", outputs="b")
    assert spans == {"x": (-1, 1, 1), "A": (0, 2, 10), "b": (1, 3, 1)}
    assert live_bytes(spans.values(), 3) == [11, 12, 11, 1]


def test_the_scheduler_finishes_one_branch_first():
    steps = [Step("", "A"), Step("", "B"), Step("A", "a"), Step("B", "b"), Step("ab", "c")]
    assert (peak_bytes(steps), peak_bytes(schedule(steps, steps[-1:], peak_bytes))) == (21, 12)


def test_the_scheduler_moves_no_read_across_a_write():
    read, write = Step("s", "a"), Step("B", "s")
    steps = [Step("", "A"), read, Step("", "B"), write, Step("s", "t"), Step("Aat", "c")]
    order = schedule(steps, steps[-1:], lambda order: order == steps)
    assert order != steps and set(order) == set(steps) and order.index(read) < order.index(write)
