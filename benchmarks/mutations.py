"""Counts how many damaged models and files `ptekit.verify` catches."""

import argparse
import sys

from ptekit.tests.support.mutations import outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=400)
    differing = caught = 0
    for seed in range(parser.parse_args().count):
        damage, differs, is_caught = outcome(seed)
        differing, caught = differing + differs, caught + (differs and is_caught)
        if differs and not is_caught:
            print(f"seed {seed}: missed: {damage}", flush=True)
    print(f"{caught} caught, of {differing} that differ in eager")
    sys.exit(caught < 0.99 * differing)


if __name__ == "__main__":
    main()
