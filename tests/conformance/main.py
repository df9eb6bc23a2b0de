"""The entry point of every backend_conformance_test target, which is `ptekit conformance` under Bazel."""

import os
import sys

from ptekit.frontend.cli import main

if __name__ == "__main__":
    # Libraries write caches under HOME, which Bazel does not set.
    os.environ["HOME"] = os.environ["TEST_TMPDIR"]
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    # Bazel runs one test per core.
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.dont_write_bytecode = True
    sys.argv[1:1] = ["conformance", f"--junit={os.environ['XML_OUTPUT_FILE']}"]
    if test_filter := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        sys.argv.append(f"--case={test_filter}")
    main()
