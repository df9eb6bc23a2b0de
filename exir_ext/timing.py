"""Compares programs' running times on a machine whose speed drifts."""

import math
import statistics
from collections.abc import Sequence

# With fewer pairs of runs than this, their spread cannot be estimated.
MIN_RUNS = 4
# The uncertainty of a ratio is this many standard errors.
_STANDARD_ERRORS = 2.5


def ratio(times: Sequence[float], baseline: Sequence[float]) -> tuple[float, float]:
    """Returns the median ratio of interleaved runs to their baseline, and its relative uncertainty.

    Each run is compared with the baseline run next to it, so a slow spell of the machine affects both.
    """
    log_ratios = [
        math.log(time / baseline_time) for time, baseline_time in zip(times, baseline, strict=False)
    ]
    median = math.exp(statistics.median(log_ratios))
    if len(log_ratios) < MIN_RUNS:
        return median, math.inf
    standard_error = statistics.stdev(log_ratios) / math.sqrt(len(log_ratios))
    return median, _STANDARD_ERRORS * standard_error


def is_conclusive(times: Sequence[float], baseline: Sequence[float], resolution: float) -> bool:
    """Says whether the ratio's uncertainty is below the measured difference, or below `resolution`.

    `resolution` is the smallest relative difference that matters.
    """
    median, uncertainty = ratio(times, baseline)
    return uncertainty < max(abs(math.log(median)), resolution)
