"""Tells programs' times apart on a machine whose speed wanders."""

import math
import statistics
from collections.abc import Sequence

# Fewer say nothing of their own spread.
LEAST_TURNS = 4
_STANDARD_ERRORS = 2.5


def ratio(times: Sequence[float], baseline: Sequence[float]) -> tuple[float, float]:
    """Of runs that took turns: the median ratio, and how far off that may be, as a share of it.

    Each is held to its neighbour in time, so a slow spell of the machine falls on both.
    """
    logs = [math.log(own / other) for own, other in zip(times, baseline, strict=False)]
    error = statistics.stdev(logs) / math.sqrt(len(logs)) if len(logs) >= LEAST_TURNS else math.inf
    return math.exp(statistics.median(logs)), _STANDARD_ERRORS * error


def is_settled(times: Sequence[float], baseline: Sequence[float], resolution: float) -> bool:
    """Whether the doubt is below the difference, or below the least difference that matters."""
    found, doubt = ratio(times, baseline)
    return doubt < max(abs(math.log(found)), resolution)
