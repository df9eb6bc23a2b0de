"""Gives each value an offset in one block of memory, such as an accelerator's scratch memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple

from ptekit.exir_ext.memory.liveness import Lifetime, Value, live_bytes

# The number of partial plans that the search keeps at each step.
_BEAM_WIDTH = 64
# With more values than this, the search is not worth its time.
_MOST_SEARCHED = 2000


@dataclass(frozen=True)
class Arena(Generic[Value]):
    """A memory plan. Values whose lifetimes overlap have no byte in common."""

    offsets: dict[Value, int]
    # The bytes that the plan needs, which are a multiple of its alignment.
    size: int


class _Block(NamedTuple):
    """The bytes from `start` up to `end`, which are in use until the step `last`."""

    start: int
    end: int
    last: int


def plan_arena(spans: Mapping[Value, Lifetime], alignment: int = 1) -> Arena[Value]:
    """Places each value at a multiple of `alignment`, in as small an arena as it can find.

    No arena is smaller than the most bytes that are alive at once. If placing the largest values first misses
    that bound, a search tries to reach it.
    """
    if alignment < 1:
        raise ValueError(f"an alignment is at least 1, and not {alignment}")
    in_order = dict(sorted(spans.items(), key=lambda entry: entry[1].first))
    padded = [Lifetime(first, last, size + -size % alignment) for first, last, size in in_order.values()]
    offsets = _largest_first(padded)
    step_count = 1 + max((span.last for span in padded), default=0)
    bound = max(live_bytes(padded, step_count))
    if _size(padded, offsets) > bound and len(padded) <= _MOST_SEARCHED:
        offsets = _search_within(padded, bound) or offsets
    return Arena(dict(zip(in_order, offsets, strict=True)), _size(padded, offsets))


def _size(spans: Sequence[Lifetime], offsets: Sequence[int]) -> int:
    return max((offset + span.size for span, offset in zip(spans, offsets, strict=True)), default=0)


def _largest_first(spans: Sequence[Lifetime]) -> Sequence[int]:
    """Places the largest values first, each in the lowest gap that is free for its whole lifetime."""
    capacity = sum(span.size for span in spans)
    placed: dict[int, _Block] = {}
    for index, span in sorted(enumerate(spans), key=lambda entry: -entry[1].size):
        busy = sorted(block for other, block in placed.items() if spans[other].overlaps(span))
        start, _ = next(_gaps(busy, span.size, capacity))
        placed[index] = _Block(start, start + span.size, span.last)
    return [placed[index].start for index in range(len(spans))]


def _search_within(spans: Sequence[Lifetime], capacity: int) -> Sequence[int] | None:
    """Searches in order of time for a plan that fits, with each value at one end of a gap.

    That finds the best plan for a chain of layers, whose results go to the two ends of the arena in turn.
    """
    # Partial plans with the same live blocks have the same future, so one of them stands for all.
    beam: dict[tuple[_Block, ...], tuple[int, ...]] = {(): ()}
    for span in spans:
        extended: dict[tuple[_Block, ...], tuple[int, ...]] = {}
        for blocks, offsets in beam.items():
            live = [block for block in blocks if block.last >= span.first]
            for start, end in _gaps(live, span.size, capacity):
                for offset in (start, end - span.size):
                    block = _Block(offset, offset + span.size, span.last)
                    extended.setdefault(tuple(sorted([*live, block])), (*offsets, offset))
        beam = dict(islice(extended.items(), _BEAM_WIDTH))
    return next(iter(beam.values()), None)


def _gaps(busy: Iterable[_Block], size: int, capacity: int) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each free range of at least `size` bytes. `busy` must be sorted."""
    free = 0
    for block in busy:
        if block.start - free >= size:
            yield free, block.start
        free = max(free, block.end)
    if capacity - free >= size:
        yield free, capacity
