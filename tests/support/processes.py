"""Runs Python in a process that can import ptekit from any folder, and lists a process's open files."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def python(*arguments, cwd=None, **variables):
    """Runs Python to its end and captures its output. `variables` are added to the environment."""
    search_path = os.pathsep.join(
        os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    )
    environment = os.environ | {"PYTHONPATH": search_path} | variables
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )


def open_files_in(folder, process="self"):
    """Returns the size of each file in a folder that a process has open, including unlinked files."""
    sizes = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().parent == folder.resolve():
                sizes.append(link.stat().st_size)
    return sizes
