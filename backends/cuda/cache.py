"""Keeps compiled things, under a digest of all that they were made from.

An entry appears whole, by a rename, and starts with its own checksum. So parallel exports at worst repeat
work, and a damaged entry is made again. Its time of modification is that of its last use.
"""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from ptekit.backends.cuda.toolchain import PACKAGES
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.scratch import ScratchFolder

_SOURCES = ("*.py", "kernels/*.py", "include/*", "simulator/*.cpp")
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{64}")
_USUAL_MEGABYTES = "1000"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# With no folder to write to, this process at least repeats nothing.
_unsaved: dict[str, bytes] = {}


def cached(kind: str, facts: object, make: Callable[[], bytes]) -> bytes:
    """`facts` must have a stable `repr`."""
    name = f"{kind}-{hashlib.sha256(repr((facts, _code(), _settings())).encode()).hexdigest()}"
    folder, limit = _folder(), _limit()
    if folder:
        with suppress(OSError):
            entry = (folder / name).read_bytes()
            if entry[:_CHECKSUM_BYTES] == _checksum(name, entry[_CHECKSUM_BYTES:]):
                with suppress(OSError):
                    os.utime(folder / name)
                return entry[_CHECKSUM_BYTES:]
    content = _unsaved[name] if name in _unsaved else make()
    entry = _checksum(name, content) + content
    if folder and len(entry) <= limit and _save(folder / name, entry):
        _shrink(folder, limit)
    else:
        _unsaved[name] = content
    return content


def _shrink(folder: Path, limit: float) -> None:
    """Drops the entries that were used least recently. The folder may be one that holds other files too."""
    entries = []
    for path in folder.iterdir():
        # Another export may be dropping them as well.
        with suppress(OSError):
            entries += [(path.stat(), path)] if _ENTRY.fullmatch(path.name) else []
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (limit := limit - status.st_size) < 0:
            with suppress(OSError):
                path.unlink()


def _limit() -> float:
    """In bytes."""
    text = os.environ.get("PTEKIT_CUDA_CACHE_MB") or _USUAL_MEGABYTES
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e6
    raise UsageError(f"PTEKIT_CUDA_CACHE_MB must be a number of megabytes, not {text!r}")


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _save(path: Path, entry: bytes) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with ScratchFolder(path.parent) as scratch:
            (scratch / "entry").write_bytes(entry)
            (scratch / "entry").replace(path)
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
    return repr((digest.hexdigest(), [version(package) for package in ("torch", *PACKAGES)]))


def _settings() -> list[tuple[str, str]]:
    """The variables by which Inductor and Triton can be steered."""
    prefixes = ("TORCHINDUCTOR_", "TRITON_")
    return sorted(
        item for item in os.environ.items() if item[0].startswith(prefixes) and "CACHE" not in item[0]
    )
