"""Locates files that installed packages ship."""

from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from ptekit.exir_ext.errors import UsageError


def wheel_file(package: str, path: str) -> Path:
    """Returns where a file of a package's wheel is installed, without importing the package."""
    try:
        return Path(str(distribution(package).locate_file(path)))
    except PackageNotFoundError:
        raise UsageError(f"ptekit needs the package {package}, which it cannot find") from None


def executorch_file(path: str) -> Path:
    return wheel_file("executorch", f"executorch/{path}")
