"""Runs Python in a new process that can import ptekit from any directory, and looks into processes."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def python(*arguments, cwd=None, **variables):
    search_path = os.pathsep.join(
        os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    )
    environment = os.environ | {"PYTHONPATH": search_path} | variables
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )


def open_files_in(folder, process="self"):
    """The size of each file in a folder that a process has open, whether or not it has a name there."""
    sizes = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().parent == folder.resolve():
                sizes.append(link.stat().st_size)
    return sizes
