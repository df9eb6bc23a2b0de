"""Runs PyTorch's OpInfo samples on the real runtime, and counts the outcomes."""

import argparse
import re
import sys
from collections import Counter

from ptekit.benchmarks.tally import finish
from ptekit.tests.support.op_info import DTYPES, FAULTS, PLACEMENTS, is_everyday, op_db, outcomes
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4, help="for each operator and dtype")
    parser.add_argument("--placement", choices=PLACEMENTS, default="vulkan", help="cpu delegates nothing")
    parser.add_argument("--only", default=".*", metavar="REGEX", help="the operators to try")
    parser.add_argument(
        "--everyday",
        action="store_true",
        help="only float32, without linear algebra, FFT, sparse and special operators",
    )
    parser.add_argument("--verbose", action="store_true", help="list every sample")
    settings = parser.parse_args()
    if settings.placement == "vulkan" and not HAS_VULKAN_RUNTIME:
        sys.exit("PTEKIT_VULKAN_RUNTIME is not set")
    operators = [info for info in op_db if re.fullmatch(settings.only, info.full_name)]
    if settings.everyday:
        operators = list(filter(is_everyday, operators))
    dtypes = DTYPES[:1] if settings.everyday else DTYPES
    counts: Counter[str] = Counter()
    results = outcomes(real_runtime, settings.placement, settings.samples, operators, dtypes)
    for name, outcome, detail in results:
        counts[outcome] += 1
        if outcome in FAULTS or settings.verbose:
            print(f"{name} | {outcome} | {' '.join(detail.split())[:400]}", flush=True)
    finish(counts, "Samples", FAULTS)


if __name__ == "__main__":
    main()
