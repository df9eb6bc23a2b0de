"""Finds what a CUDA export needs besides g++: Triton, and the tools and headers in NVIDIA's wheels."""

import platform
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.wheel import wheel_file

PACKAGES = ("triton", "nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-cuda-runtime")


@cache
def require_toolchain() -> None:
    """Raises a UsageError on an unsupported platform, or one that names every missing package."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UsageError(
            f"the CUDA backend needs Linux on x86-64, and this is {platform.system()} on {platform.machine()}"
        )
    missing = [package for package in PACKAGES if not _is_installed(package)]
    if missing:
        raise UsageError(
            f"the CUDA backend needs {', '.join(missing)}, which it cannot find: "
            "install ptekit again with its dependencies. The other backends work without them"
        )


def cuda_includes() -> list[str]:
    """Returns the compiler flags that find the CUDA headers."""
    folders = (
        wheel_file(package, "nvidia/cu13/include") for package in ("nvidia-cuda-runtime", "nvidia-cuda-crt")
    )
    return [f"-I{folder}" for folder in dict.fromkeys(folders)]


def _is_installed(package: str) -> bool:
    try:
        distribution(package)
    except PackageNotFoundError:
        return False
    return package != "triton" or find_spec(package) is not None
