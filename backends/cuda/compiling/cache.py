"""An on-disk cache of compiled artifacts, keyed by a digest of all that they were made from.

An entry appears atomically, by a rename, and starts with its own checksum. So parallel exports at worst
repeat work, and a damaged entry is rebuilt. An entry's modification time is the time of its last use.
"""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from ptekit.backends.cuda.compiling.sources import source_digest
from ptekit.backends.cuda.compiling.toolchain import PACKAGES
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.scratch import ScratchFolder

_ENTRY_NAME = re.compile(r"[a-z]+-[0-9a-f]{64}")
_DEFAULT_MEGABYTES = "1000"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Entries that could not be written are kept here, so that this process at least builds nothing twice.
_unsaved: dict[str, bytes] = {}


def cached(kind: str, key: object, build: Callable[[], bytes]) -> bytes:
    """Returns the cached artifact for `key`, which must have a stable `repr`, or builds and stores it."""
    whole_key = repr((key, _toolchain_key(), _compiler_variables()))
    name = f"{kind}-{hashlib.sha256(whole_key.encode()).hexdigest()}"
    folder = _folder()
    limit = _limit_in_bytes()
    stored = _load(folder / name) if folder else None
    if stored is not None:
        return stored

    content = _unsaved[name] if name in _unsaved else build()
    entry = _checksum(name, content) + content
    if folder and len(entry) <= limit and _save(folder / name, entry):
        _evict(folder, limit)
    else:
        _unsaved[name] = content
    return content


def _load(path: Path) -> bytes | None:
    """Returns an entry's content and marks the entry as used, or returns None if it is absent or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    content = entry[_CHECKSUM_BYTES:]
    if entry[:_CHECKSUM_BYTES] != _checksum(path.name, content):
        return None
    with suppress(OSError):
        os.utime(path)
    return content


def _save(path: Path, entry: bytes) -> bool:
    """Writes an entry, and says whether that succeeded."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with ScratchFolder(path.parent) as scratch:
            (scratch / "entry").write_bytes(entry)
            (scratch / "entry").replace(path)
    except OSError:
        return False
    return True


def _evict(folder: Path, limit: float) -> None:
    """Drops the least recently used entries beyond `limit` bytes, and leaves any other files alone."""
    entries = {}
    for path in folder.iterdir():
        if _ENTRY_NAME.fullmatch(path.name):
            # Another export may be evicting the same entries.
            with suppress(OSError):
                entries[path] = path.stat()
    total = 0
    for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns, reverse=True):
        total += entries[path].st_size
        if total > limit:
            with suppress(OSError):
                path.unlink()


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _limit_in_bytes() -> float:
    text = os.environ.get("PTEKIT_CUDA_CACHE_MB") or _DEFAULT_MEGABYTES
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e6
    raise UsageError(f"PTEKIT_CUDA_CACHE_MB must be a number of megabytes, not {text!r}")


def _folder() -> Path | None:
    """Returns the cache's folder, or None if the cache is off."""
    if chosen := os.environ.get("PTEKIT_CUDA_CACHE"):
        return None if chosen == "off" else Path(chosen)
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ptekit")
    return Path(os.environ.get("PTEKIT_CACHE") or default, "cuda")


@cache
def _toolchain_key() -> tuple[str, ...]:
    """Identifies ptekit's own code, and the releases of the compilers that it drives."""
    return source_digest(), *(version(package) for package in ("torch", *PACKAGES))


def _compiler_variables() -> list[tuple[str, str]]:
    """Returns the environment variables that can change what Inductor and Triton generate."""
    return sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(("TORCHINDUCTOR_", "TRITON_")) and "CACHE" not in name
    )
