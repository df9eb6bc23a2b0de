"""A weight's bytes on their way to a file. Large ones wait on disk, so an export holds no second copy.

They wait in files that have no name, which the system frees when the last process that uses them has closed
them or ended. So a killed process leaves nothing, and neither side of a fork can take them from the other.
"""

import hashlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ptekit.exir_ext.executorch_internals import deferred_data

_LARGEST_IN_MEMORY = 1 << 20
_CHUNK_BYTES = 8 << 20
# Weights share a file, since a process may have few open. A file that has grown to this size takes no more,
# since a single weight that is still in use keeps all of it.
_FULL_SPOOL_BYTES = 256 << 20

# Holds a weak reference to the spool that each thread is filling.
_thread = threading.local()


class _Spool:
    """A file of weights. Only the thread that made it appends to it, and anyone may read it."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile(prefix="ptekit-") as file:
            self._descriptor = os.dup(file.fileno())
        # A program may still save while it exits.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._owner = os.getpid()
        self.size = 0

    @property
    def takes_more(self) -> bool:
        return self._owner == os.getpid() and self.size < _FULL_SPOOL_BYTES

    def append(self, chunk: memoryview) -> None:
        while chunk:
            written = os.pwrite(self._descriptor, chunk, self.size)
            self.size += written
            chunk = chunk[written:]

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)
        self.size = size

    def read(self, start: int, size: int) -> Iterator[bytes]:
        """It reads by position, since threads and forked children share the descriptor's offset."""
        end = start + size
        while start < end:
            chunk = os.pread(self._descriptor, min(end - start, _CHUNK_BYTES), start)
            if not chunk:
                raise OSError("a weight's temporary file was cut short")
            start += len(chunk)
            yield chunk


def blob_of(tensor: torch.Tensor) -> tuple[str, Any]:
    """The SHA-256 of a tensor's elements in order, and those bytes as ExecuTorch's named data takes them.

    It is a snapshot: the caller may change the weight afterwards.
    """
    # Windows cannot read by position.
    if tensor.nbytes > _LARGEST_IN_MEMORY and hasattr(os, "pread"):
        # With no room on disk, memory will do.
        with suppress(OSError):
            return _on_disk(tensor)
    data = b"".join(_chunks(tensor))
    return hashlib.sha256(data).hexdigest(), data


def _on_disk(tensor: torch.Tensor) -> tuple[str, Any]:
    spool = _spool_to_fill()
    start = spool.size
    digest = hashlib.sha256()
    try:
        for chunk in _chunks(tensor):
            digest.update(chunk)
            spool.append(chunk)
    except BaseException:
        spool.truncate(start)
        raise
    return digest.hexdigest(), deferred_data(partial(spool.read, start), tensor.nbytes, digest.digest())


def _spool_to_fill() -> _Spool:
    spool = _thread.spool() if hasattr(_thread, "spool") else None
    if spool is None or not spool.takes_more:
        spool = _Spool()
        _thread.spool = weakref.ref(spool)
    return spool


def _chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    rows = torch.atleast_1d(tensor.detach())
    for part in rows.split(max(1, _CHUNK_BYTES * len(rows) // rows.nbytes)) if rows.nbytes else ():
        yield part.contiguous().view(-1).view(torch.uint8).numpy().data
