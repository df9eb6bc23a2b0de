"""Shares allocations between needs that do not overlap in time. Each is as large as its largest need."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heappop, heappush, nsmallest
from typing import Any, NamedTuple

# Partial plans kept at each step of the search, and the most allocations among which it is worth its time.
_BEAM = 24
_MOST_SEARCHED = 12


class Need(NamedTuple):
    # Both count.
    first: int
    last: int
    size: int


def share_allocations(needs: Sequence[Need]) -> list[int]:
    """The allocation of each need. The needs must be in order of their start."""
    floor, plan = least_sizes(needs), _largest_first(needs)
    if total_size(needs, plan) == sum(floor) or len(floor) > _MOST_SEARCHED:
        return plan
    return min(plan, _search(needs, floor), key=lambda each: total_size(needs, each))


def total_size(needs: Sequence[Need], plan: Sequence[int]) -> int:
    sizes: dict[int, int] = {}
    for need, number in zip(needs, plan, strict=True):
        sizes[number] = max(sizes.get(number, 0), need.size)
    return sum(sizes.values())


def least_sizes(needs: Sequence[Need]) -> list[int]:
    """No plan does better: its k-th largest allocation must hold the k-th largest need of every moment."""
    floor: list[int] = []
    alive: list[int] = []
    endings: list[tuple[int, int]] = []
    for need in needs:
        while endings and endings[0][0] < need.first:
            alive.remove(-heappop(endings)[1])
        insort(alive, -need.size)
        heappush(endings, (need.last, need.size))
        floor += [0] * (len(alive) - len(floor))
        # A plan this large is not searched, so its floor need not be exact.
        for rank, size in enumerate(alive[: _MOST_SEARCHED + 1]):
            floor[rank] = max(floor[rank], -size)
    return floor


def _largest_first(needs: Sequence[Need]) -> list[int]:
    """The rest fill the gaps that they leave."""
    plan, allocations = [0] * len(needs), list[list[Need]]()
    for index in sorted(range(len(needs)), key=lambda index: -needs[index].size):
        need = needs[index]
        for number, busy in enumerate(allocations):
            at = bisect_left(busy, need)
            if (at == 0 or busy[at - 1].last < need.first) and (
                at == len(busy) or need.last < busy[at].first
            ):
                busy.insert(at, need)
                plan[index] = number
                break
        else:
            plan[index] = len(allocations)
            allocations.append([need])
    return plan


def _search(needs: Sequence[Need], floor: list[int]) -> list[int]:
    """A beam search in order of time, for the plan that grows the least sizes least."""
    # From each allocation's size and the time until which it is busy, to the choices made, as a linked list.
    plans: dict[tuple[tuple[int, int], ...], Any] = {tuple((size, -2) for size in floor): None}
    for need in needs:
        extended: dict[tuple[tuple[int, int], ...], Any] = {}
        for state, choices in plans.items():
            now = [(size, until if until >= need.first else -2) for size, until in state]
            for number, (size, until) in enumerate(now):
                if until < need.first:
                    extended.setdefault(
                        (*now[:number], (max(size, need.size), need.last), *now[number + 1 :]),
                        (number, choices),
                    )
        # Among equals, prefer those that tie up little memory for long.
        best = nsmallest(
            _BEAM,
            extended,
            key=lambda state: (
                sum(size for size, _ in state),
                sum(size * max(0, until - need.first) for size, until in state),
            ),
        )
        plans = {state: extended[state] for state in best}
    plan, choices = [], next(iter(plans.values()))
    while choices:
        number, choices = choices
        plan.append(number)
    return plan[::-1]
