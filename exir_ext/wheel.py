"""Files of ExecuTorch's wheel."""

from importlib.metadata import distribution
from pathlib import Path


def executorch_file(path: str) -> Path:
    return Path(str(distribution("executorch").locate_file(f"executorch/{path}")))
