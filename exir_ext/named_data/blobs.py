"""Holds weights' bytes until they are saved. Large weights wait on disk, so an export holds no second copy.

They wait in spools: temporary files without a name, which the system frees when the last process that uses
them closes them or ends. So a killed process leaves nothing behind, and neither side of a fork can delete
them from under the other.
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
from ptekit.exir_ext.offload.mapped_files import is_spilled, release_pages, release_spilled_pages

_LARGEST_IN_MEMORY = 64 << 10
_CHUNK_BYTES = 8 << 20
# Weights share a spool, since a process may have only so many files open. A spool of this size takes no more
# weights, since a single weight that is still in use keeps the whole file alive.
_FULL_SPOOL_BYTES = 256 << 20

# Holds a weak reference to the spool that each thread is filling.
_thread = threading.local()


class _Spool:
    """A file of weights. Only the thread that created it appends to it, and any thread may read it."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile(prefix="ptekit-") as file:
            self._descriptor = os.dup(file.fileno())
        # The file stays open at exit, since an exit handler may still save a program.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._owner_pid = os.getpid()
        self.size = 0

    @property
    def accepts_more(self) -> bool:
        return self._owner_pid == os.getpid() and self.size < _FULL_SPOOL_BYTES

    def append(self, chunk: memoryview) -> None:
        while chunk:
            written = os.pwrite(self._descriptor, chunk, self.size)
            self.size += written
            chunk = chunk[written:]

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)
        self.size = size

    def read(self, start: int, size: int) -> Iterator[bytes]:
        """Yields a range of the file in chunks.

        It reads by position, since threads and forked children share the descriptor's offset.
        """
        end = start + size
        while start < end:
            chunk = os.pread(self._descriptor, min(end - start, _CHUNK_BYTES), start)
            if not chunk:
                raise OSError("a weight's temporary file was cut short")
            start += len(chunk)
            yield chunk


def blob_of(tensor: torch.Tensor) -> tuple[str, Any]:
    """Returns the SHA-256 of a tensor's contiguous bytes, and those bytes as a value for named data.

    The bytes are a snapshot, so the caller may change the tensor afterwards. But a weight that a `Spill` has
    put on disk is final, and is read from there.
    """
    # Otherwise the quantized weights that earlier blobs were made from would all end up in memory.
    release_spilled_pages()
    if tensor.is_contiguous() and is_spilled(tensor):
        return _blob_in_spill(tensor)
    # Windows cannot read by position.
    if tensor.nbytes > _LARGEST_IN_MEMORY and hasattr(os, "pread"):
        # If the disk is full, the bytes are kept in memory.
        with suppress(OSError):
            return _blob_on_disk(tensor)
    data = b"".join(_chunks(tensor))
    return hashlib.sha256(data).hexdigest(), data


def _blob_in_spill(tensor: torch.Tensor) -> tuple[str, Any]:
    data = tensor.detach().view(-1).view(torch.uint8)

    def read(size: int) -> Iterator[Any]:
        for chunk in data[:size].split(_CHUNK_BYTES):
            yield chunk.numpy().data
            release_pages(chunk)

    digest = hashlib.sha256()
    for chunk in read(len(data)):
        digest.update(chunk)
    return digest.hexdigest(), deferred_data(read, len(data), digest.digest())


def _blob_on_disk(tensor: torch.Tensor) -> tuple[str, Any]:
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
    if spool is None or not spool.accepts_more:
        spool = _Spool()
        _thread.spool = weakref.ref(spool)
    return spool


def _chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yields a tensor's bytes in whole rows, so that a strided tensor is never copied all at once."""
    rows = torch.atleast_1d(tensor.detach())
    if not rows.nbytes:
        return
    rows_per_chunk = max(1, _CHUNK_BYTES * len(rows) // rows.nbytes)
    for part in rows.split(rows_per_chunk):
        # A single element counts as contiguous with any stride, which a view as bytes refuses.
        flat = part.contiguous().as_strided([part.numel()], [1])
        yield flat.view(torch.uint8).numpy().data
