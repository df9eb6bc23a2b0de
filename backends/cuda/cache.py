"""Keeps compiled things, under a digest of all that they were made from.

An entry appears whole, by a rename, and starts with its own checksum. So parallel exports at worst repeat
work, and a damaged entry is made again.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

_PACKAGES = ("torch", "triton", "nvidia-cuda-nvcc", "nvidia-cuda-runtime")
_SOURCES = ("*.py", "kernels/*.py", "include/*", "simulator/*.cpp")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# With no folder to write to, this process at least repeats nothing.
_unsaved: dict[str, bytes] = {}


def cached(kind: str, facts: object, make: Callable[[], bytes]) -> bytes:
    """`facts` must have a stable `repr`."""
    name = f"{kind}-{hashlib.sha256(repr((facts, _code(), _settings())).encode()).hexdigest()}"
    folder = _folder()
    if folder:
        with suppress(OSError):
            entry = (folder / name).read_bytes()
            if entry[:_CHECKSUM_BYTES] == _checksum(name, entry[_CHECKSUM_BYTES:]):
                return entry[_CHECKSUM_BYTES:]
    content = _unsaved[name] if name in _unsaved else make()
    if not (folder and _save(folder / name, _checksum(name, content) + content)):
        _unsaved[name] = content
    return content


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _save(path: Path, entry: bytes) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, "entry").write_bytes(entry)
            Path(scratch, "entry").replace(path)
    except OSError:
        return False
    return True


def _folder() -> Path | None:
    if chosen := os.environ.get("PTEKIT_CUDA_CACHE"):
        return None if chosen == "off" else Path(chosen)
    shared = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ptekit")
    return Path(os.environ.get("PTEKIT_CACHE") or shared, "cuda")


@cache
def _code() -> str:
    """Stands for this backend, and the compilers that it drives."""
    files = sorted(file for pattern in _SOURCES for file in Path(__file__).parent.glob(pattern))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    return repr((digest.hexdigest(), [version(package) for package in _PACKAGES]))


def _settings() -> list[tuple[str, str]]:
    """The variables by which Inductor and Triton can be steered."""
    prefixes = ("TORCHINDUCTOR_", "TRITON_")
    return sorted(
        item for item in os.environ.items() if item[0].startswith(prefixes) and "CACHE" not in item[0]
    )
