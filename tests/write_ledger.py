"""Runs the tests on the real Vulkan runtime and, if all pass, writes backends/vulkan/ledger.txt.

With `--add` and arguments for pytest, it runs only those tests, and adds their calls to the ledger.
"""

import argparse
import os
import sys
from pathlib import Path

import pytest

from ptekit.backends.vulkan.ledger import tried_signatures
from ptekit.tests.support import ledger
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME

HEADER = "# Written by `tools/bazel run //tests:write_ledger`, from tests that passed on the real runtime."
# The fixtures exist only in the runfiles of their own test.
FOLDERS = ("backends/vulkan", "frontend", "tests", "--ignore=tests/fixtures")


class Recorder:
    """A pytest plug-in that keeps the tests which `on_each_runner` gives the real runtime."""

    def __init__(self):
        self.signatures = set()

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.get_closest_marker("real_vulkan")]

    def record(self, program):
        self.signatures |= ledger.signatures(program if isinstance(program, bytes) else program.buffer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", nargs=argparse.REMAINDER, help="the tests to run, as pytest takes them")
    chosen = parser.parse_args().add
    if chosen == []:
        parser.error("--add needs the tests to run")
    if not HAS_VULKAN_RUNTIME:
        sys.exit("PTEKIT_VULKAN_RUNTIME is not set, and only the real runtime may write the ledger")
    # Run far more random programs than CI does, so that the ledger covers users' programs too.
    os.environ.setdefault("PTEKIT_RANDOM_PROGRAMS", "1000")
    recorder = Recorder()
    with ledger.has_run.listening(recorder.record):
        status = pytest.main(["-q", "-p", "no:cacheprovider", *(chosen or FOLDERS)], plugins=[recorder])
    if status or not recorder.signatures:
        sys.exit("the ledger is unchanged, since the tests did not pass")
    path = Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY", "."), "backends/vulkan/ledger.txt")
    kept = tried_signatures() if chosen else frozenset()
    path.write_text("\n".join([HEADER, *sorted(recorder.signatures | kept), ""]))


if __name__ == "__main__":
    main()
