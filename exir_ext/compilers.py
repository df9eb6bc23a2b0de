"""Finds g++, and runs it and other compilers."""

import os
import shutil
from functools import cache
from pathlib import Path

from ptekit.exir_ext.children import run_child
from ptekit.exir_ext.errors import PtekitError, UsageError


def host_compiler(needed_by: str = "the CUDA backend") -> str:
    if not (path := shutil.which("g++")):
        raise UsageError(f"{needed_by} needs g++: install it, for example with 'sudo apt-get install g++'")
    return path


@cache
def compiler_version(compiler: str) -> str:
    return run(compiler, "--version").splitlines()[0]


def run(*command: str | Path, cwd: Path | None = None) -> str:
    """What the program printed."""
    # The caller's include and library paths must not reach the file.
    environment = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
    try:
        done = run_child(command, cwd, environment)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line.lower()), " ".join(lines[-1:]))
        raise PtekitError(f"{Path(command[0]).name} failed with status {done.returncode}: {cause}")
    return done.stdout + done.stderr
