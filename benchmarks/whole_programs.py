"""Runs random programs with state, aliases, dynamic sizes and invalid calls on the real runtime."""

import argparse
import gc
import sys
from collections import Counter

from ptekit.benchmarks.tally import finish
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime
from ptekit.tests.support.whole_programs import BRANCHES, FAULTS, RIGHT, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    settings = parser.parse_args()
    if not HAS_VULKAN_RUNTIME:
        sys.exit("PTEKIT_VULKAN_RUNTIME is not set")
    # Otherwise the garbage collector scans all of PyTorch's objects again and again.
    gc.freeze()
    counts: Counter[str] = Counter()
    for seed in range(settings.first, settings.first + settings.count):
        result, detail = outcome(seed, real_runtime)
        counts[result] += 1
        if result not in (RIGHT, BRANCHES):
            print(f"seed {seed}: {result}: {detail}", flush=True)
    finish(counts, "Programs", FAULTS)


if __name__ == "__main__":
    main()
