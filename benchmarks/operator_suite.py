"""Runs the operator suite that ships in ExecuTorch's wheel, and counts where its programs end up."""

import argparse
from collections import Counter

from ptekit.benchmarks.tally import finish
from ptekit.tests.support.operator_suite import FAULTS, outcomes
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, judged_runtime, simulate
from ptekit.tests.support.vulkan_drivers import installed_variants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--verbose", action="store_true", help="list each program that is not wholly on the GPU"
    )
    verbose = parser.parse_args().verbose
    print(
        f"on the real runtime, and {', '.join(installed_variants())}"
        if HAS_VULKAN_RUNTIME
        else "on the interpreter"
    )
    counts: Counter[str] = Counter()
    for name, outcome, detail in outcomes(judged_runtime if HAS_VULKAN_RUNTIME else simulate):
        counts[outcome] += 1
        if outcome in FAULTS or (verbose and detail):
            print(f"{name}: {outcome}: {detail}", flush=True)
    finish(counts, "Programs", FAULTS)


if __name__ == "__main__":
    main()
