"""Finds g++, and runs it and other compilers."""

import os
import shutil
from functools import cache
from pathlib import Path

from ptekit.exir_ext.child_processes import run_child
from ptekit.exir_ext.errors import PtekitError, UsageError


def host_compiler(needed_by: str = "the CUDA backend") -> str:
    """Returns the path of g++, or raises a UsageError that says what needs it."""
    if not (path := shutil.which("g++")):
        raise UsageError(f"{needed_by} needs g++: install it, for example with 'sudo apt-get install g++'")
    return path


@cache
def compiler_version(compiler: str) -> str:
    return run(compiler, "--version").splitlines()[0]


def run(*command: str | Path, cwd: Path | None = None) -> str:
    """Runs a command and returns what it printed. Raises a PtekitError if the command fails."""
    # The environment is kept minimal, so that the caller's include and library paths cannot affect the
    # output.
    environment = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
    try:
        result = run_child(command, cwd, environment)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode:
        lines = result.stderr.splitlines()
        cause = next((line for line in lines if "error" in line.lower()), " ".join(lines[-1:]))
        raise PtekitError(f"{Path(command[0]).name} failed with status {result.returncode}: {cause}")
    return result.stdout + result.stderr
