"""The entry point of every pytest_test target."""

import gc
import os
import sys

import pytest


def main() -> int:
    scratch = os.environ["TEST_TMPDIR"]
    # Libraries write caches under HOME, which Bazel does not set.
    os.environ["HOME"] = scratch
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = scratch
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    # Bazel runs one test per core.
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.dont_write_bytecode = True
    # PyTorch makes a million long-lived objects, which the garbage collector would scan again and again.
    gc.set_threshold(200_000)
    selection = os.environ.get("TESTBRIDGE_TEST_ONLY", "")
    # A test that is asked for by name runs even if it takes long.
    markers = "" if selection or os.environ.get("PTEKIT_EXTENDED_TESTS") else "not extended"
    report = f"--junitxml={os.environ['XML_OUTPUT_FILE']}"
    settings = ["-p", "no:cacheprovider", f"--basetemp={scratch}/pytest", report]
    return pytest.main([*settings, "-k", selection, "-m", markers, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
