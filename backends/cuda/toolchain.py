"""What a CUDA export needs: g++, Triton, and the tools in NVIDIA's wheels."""

import platform
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec

from ptekit.exir_ext.compilers import compiler_version, host_compiler, run
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.wheel import wheel_file

__all__ = ["compiler_version", "cuda_includes", "host_compiler", "require_toolchain", "run", "wheel_file"]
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


def cuda_includes() -> list[str]:
    folders = (
        wheel_file(package, "nvidia/cu13/include") for package in ("nvidia-cuda-runtime", "nvidia-cuda-crt")
    )
    return [f"-I{folder}" for folder in dict.fromkeys(folders)]
