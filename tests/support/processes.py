"""Runs Python in a new process that can import ptekit from any directory."""

import os
import subprocess
import sys


def python(*arguments, cwd=None, **variables):
    search_path = os.pathsep.join(
        os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    )
    environment = os.environ | {"PYTHONPATH": search_path} | variables
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
