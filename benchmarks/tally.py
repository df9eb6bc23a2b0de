"""How the benchmarks that count outcomes end."""

import sys
from collections import Counter
from collections.abc import Sequence


def finish(counts: Counter[str], unit: str, faults: Sequence[str]) -> None:
    """Prints a table with the faults last, and fails if there is one."""
    print(f"| Outcome | {unit} |\n|---|---|")
    for outcome in [*(each for each, _ in counts.most_common() if each not in faults), *faults]:
        print(f"| {outcome} | {counts[outcome]} |")
    sys.exit(any(counts[fault] for fault in faults))
