"""Runs the operator suite that ships in ExecuTorch's wheel, and counts where its programs end up."""

import argparse
from collections import Counter

from ptekit.benchmarks.tally import finish
from ptekit.tests.support.operator_suite import FAULTS, outcomes
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, cross_checked_runtime, simulate
from ptekit.tests.support.vulkan_drivers import installed_variants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--verbose", action="store_true", help="list each program that is not fully delegated"
    )
    verbose = parser.parse_args().verbose
    if HAS_VULKAN_RUNTIME:
        print(f"on the real runtime, and {', '.join(installed_variants())}")
    else:
        print("on the interpreter")
    counts: Counter[str] = Counter()
    for name, outcome, detail in outcomes(cross_checked_runtime if HAS_VULKAN_RUNTIME else simulate):
        counts[outcome] += 1
        if outcome in FAULTS or (verbose and detail):
            print(f"{name}: {outcome}: {detail}", flush=True)
    finish(counts, "Programs", FAULTS)


if __name__ == "__main__":
    main()
