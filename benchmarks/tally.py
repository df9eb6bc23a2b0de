"""The final table and exit status of the benchmarks that count outcomes."""

import sys
from collections import Counter
from collections.abc import Sequence


def finish(counts: Counter[str], unit: str, faults: Sequence[str]) -> None:
    """Prints a table with the faults last, and exits with a failure if any fault occurred."""
    print(f"| Outcome | {unit} |\n|---|---|")
    harmless = [outcome for outcome, _ in counts.most_common() if outcome not in faults]
    for outcome in [*harmless, *faults]:
        print(f"| {outcome} | {counts[outcome]} |")
    sys.exit(1 if any(counts[fault] for fault in faults) else 0)
