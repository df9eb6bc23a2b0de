"""Shares allocations among values that never overlap in time, for a device that has no offsets.

Each lifetime is a request for memory, and an allocation is as large as its largest request.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from functools import partial
from heapq import heappop, heappush, nsmallest

from ptekit.exir_ext.memory.liveness import Lifetime

# The number of partial plans that the search keeps at each step.
_BEAM_WIDTH = 24
# With more allocations than this, the search is not worth its time.
_MOST_SEARCHED = 12
# This time is earlier than the start of any request. A graph's inputs start at -1.
_IDLE = -2

# The size of each allocation, and the time until which it is busy.
_Allocations = tuple[tuple[int, int], ...]
# A linked list of the allocations that the requests so far have got, with the latest first.
_Choices = tuple[int, "_Choices"] | None


def share_allocations(spans: Iterable[Lifetime]) -> list[int]:
    """Returns the number of each lifetime's allocation."""
    by_start = sorted(enumerate(spans), key=lambda entry: entry[1].first)
    plan = _plan([span for _, span in by_start])
    numbers = {position: number for (position, _), number in zip(by_start, plan, strict=True)}
    return [numbers[position] for position in range(len(numbers))]


def _plan(requests: Sequence[Lifetime]) -> list[int]:
    """Takes the requests in order of their start, as the functions below do."""
    bounds = lower_bounds(requests)
    greedy = _largest_first(requests)
    if total_size(requests, greedy) == sum(bounds) or len(bounds) > _MOST_SEARCHED:
        return greedy
    return min(greedy, _beam_search(requests, bounds), key=partial(total_size, requests))


def total_size(requests: Sequence[Lifetime], plan: Sequence[int]) -> int:
    sizes: dict[int, int] = {}
    for request, allocation in zip(requests, plan, strict=True):
        sizes[allocation] = max(sizes.get(allocation, 0), request.size)
    return sum(sizes.values())


def lower_bounds(requests: Sequence[Lifetime]) -> list[int]:
    """Returns the least size of each allocation in any plan, largest first.

    The k-th largest allocation must hold the k-th largest of the requests that are alive at any one time.
    """
    bounds: list[int] = []
    # The sizes of the live requests are negated, so that the largest sorts first.
    alive: list[int] = []
    endings: list[tuple[int, int]] = []
    for request in requests:
        while endings and endings[0][0] < request.first:
            _, size = heappop(endings)
            alive.remove(-size)
        insort(alive, -request.size)
        heappush(endings, (request.last, request.size))
        bounds += [0] * (len(alive) - len(bounds))
        # A plan with more allocations is not searched, so its later bounds need not be exact.
        for rank, negated_size in enumerate(alive[: _MOST_SEARCHED + 1]):
            bounds[rank] = max(bounds[rank], -negated_size)
    return bounds


def _largest_first(requests: Sequence[Lifetime]) -> list[int]:
    """Places the largest requests first, and fills the gaps that they leave with the smaller ones."""
    plan = [0] * len(requests)
    allocations: list[list[Lifetime]] = []
    for index in sorted(range(len(requests)), key=lambda index: -requests[index].size):
        request = requests[index]
        for number, placed in enumerate(allocations):
            slot = bisect_left(placed, request)
            starts_after_previous = slot == 0 or placed[slot - 1].last < request.first
            if starts_after_previous and (slot == len(placed) or request.last < placed[slot].first):
                placed.insert(slot, request)
                plan[index] = number
                break
        else:
            plan[index] = len(allocations)
            allocations.append([request])
    return plan


def _beam_search(requests: Sequence[Lifetime], bounds: list[int]) -> list[int]:
    """Searches in order of time for the plan that grows the allocations least beyond their lower bounds."""
    beam: dict[_Allocations, _Choices] = {tuple((size, _IDLE) for size in bounds): None}
    for request in requests:
        extended: dict[_Allocations, _Choices] = {}
        for allocations, choices in beam.items():
            current = [(size, until if until >= request.first else _IDLE) for size, until in allocations]
            for number, (size, until) in enumerate(current):
                if until == _IDLE:
                    taken = (max(size, request.size), request.last)
                    extended.setdefault((*current[:number], taken, *current[number + 1 :]), (number, choices))
        best = nsmallest(_BEAM_WIDTH, extended, key=partial(_score, request.first))
        beam = {allocations: extended[allocations] for allocations in best}

    plan = []
    choices = next(iter(beam.values()))
    while choices:
        number, choices = choices
        plan.append(number)
    return plan[::-1]


def _score(time: int, allocations: _Allocations) -> tuple[int, int]:
    """Ranks partial plans by their total size, and then by how much memory they tie up for how long."""
    total = sum(size for size, _ in allocations)
    tied_up = sum(size * max(0, until - time) for size, until in allocations)
    return total, tied_up
