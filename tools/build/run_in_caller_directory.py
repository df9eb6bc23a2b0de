"""The entry point of //:ptekit. `bazel run` starts in the runfiles, but paths are the caller's."""

import os

from ptekit.frontend.cli import main

if __name__ == "__main__":
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    main()
