"""Finds and runs the programs that a CUDA export needs: g++, and the tools in NVIDIA's wheels."""

import os
import shutil
import subprocess
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from ptekit.exir_ext.errors import PtekitError, UsageError


def wheel_file(package: str, path: str) -> Path:
    try:
        return Path(str(distribution(package).locate_file(path)))
    except PackageNotFoundError:
        raise UsageError(
            f"the CUDA backend needs the package {package}, which exists for Linux only"
        ) from None


def cuda_includes() -> list[str]:
    folders = (
        wheel_file(package, "nvidia/cu13/include") for package in ("nvidia-cuda-runtime", "nvidia-cuda-crt")
    )
    return [f"-I{folder}" for folder in dict.fromkeys(folders)]


def host_compiler() -> str:
    if not (path := shutil.which("g++")):
        raise UsageError(
            "the CUDA backend needs g++: install it, for example with 'sudo apt-get install g++'"
        )
    return path


@cache
def compiler_version(compiler: str) -> str:
    return run(compiler, "--version").splitlines()[0]


def run(*command: str | Path, cwd: Path | None = None) -> str:
    """What the program printed."""
    # The caller's include and library paths must not reach the file.
    environment = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
    try:
        done = subprocess.run(
            command, cwd=cwd, env=environment, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line.lower()), " ".join(lines[-1:]))
        raise PtekitError(f"{Path(command[0]).name} failed with status {done.returncode}: {cause}")
    return done.stdout + done.stderr
