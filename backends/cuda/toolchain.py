"""Finds and runs the programs that a CUDA export needs: g++, and the tools in NVIDIA's wheels."""

import os
import platform
import shutil
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path

from ptekit.backends.cuda.children import run_child
from ptekit.exir_ext.errors import PtekitError, UsageError

PACKAGES = ("triton", "nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-cuda-runtime")


@cache
def require_toolchain() -> None:
    """Names all that is lacking at once."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UsageError(
            f"the CUDA backend needs Linux on x86-64, and this is {platform.system()} on {platform.machine()}"
        )
    lacking = [package for package in PACKAGES if not _is_installed(package)]
    if lacking:
        raise UsageError(
            f"the CUDA backend needs {', '.join(lacking)}, which it cannot find: "
            "install ptekit again with its dependencies. The other backends work without them"
        )


def _is_installed(package: str) -> bool:
    try:
        distribution(package)
    except PackageNotFoundError:
        return False
    return package != "triton" or find_spec(package) is not None


def wheel_file(package: str, path: str) -> Path:
    try:
        return Path(str(distribution(package).locate_file(path)))
    except PackageNotFoundError:
        raise UsageError(f"the CUDA backend needs the package {package}, which it cannot find") from None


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
        done = run_child(command, cwd, environment)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line.lower()), " ".join(lines[-1:]))
        raise PtekitError(f"{Path(command[0]).name} failed with status {done.returncode}: {cause}")
    return done.stdout + done.stderr
