"""Counts how many damaged models and files `ptekit.verify` catches."""

import argparse
import sys

from ptekit.tests.support.mutations import outcome

_REQUIRED_SHARE = 0.99


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=400)
    differing = caught = 0
    for seed in range(parser.parse_args().count):
        damage, differs, is_caught = outcome(seed)
        if not differs:
            continue
        differing += 1
        if is_caught:
            caught += 1
        else:
            print(f"seed {seed}: missed: {damage}", flush=True)
    print(f"{caught} caught, of {differing} that differ in eager")
    if caught < _REQUIRED_SHARE * differing:
        sys.exit(1)


if __name__ == "__main__":
    main()
