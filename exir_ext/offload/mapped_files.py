"""Tensors that lie in memory-mapped files, whose pages a process can give back once it has read them."""

import math
import mmap
import os
import tempfile
import warnings
import weakref
from contextlib import suppress
from typing import BinaryIO

import torch

from ptekit.exir_ext.forking import ProcessLock

# A page fault may map the neighbouring pages too, up to a huge page.
_HUGE_PAGE = 2 << 20
# Tensors share a temporary file, since each mapping holds a descriptor and a process may have only so many.
_SPILL_FILE_BYTES = 256 << 20
_SMALLEST_MAPPED = 64 << 10
_ALIGNMENT = 64

_lock = ProcessLock()
_spill_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_addresses: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


class MappedFile:
    """A whole file in the address space. The mapping lasts as long as any tensor that lies in it."""

    def __init__(self, file: BinaryIO, *, is_writable: bool = False) -> None:
        # Either kind of mapping is shared with the file, so to release a page loses nothing.
        access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
        self.mapping = mmap.mmap(file.fileno(), 0, access=access)
        with _lock:
            _addresses[self.mapping] = self.elements(0, 1, torch.uint8).data_ptr()

    def elements(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns a vector of the elements that start at a byte offset."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return torch.frombuffer(self.mapping, dtype=dtype, count=count, offset=offset)


class Spill:
    """Moves tensors into temporary files. These have no names, so even a killed process leaves none."""

    def __init__(self) -> None:
        self._descriptor = -1
        self._file: MappedFile | None = None
        self._used = 0

    def moved(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy of a contiguous tensor in a file, or itself if it is small or the disk is full."""
        # Windows cannot write by position.
        if tensor.nbytes >= _SMALLEST_MAPPED and hasattr(os, "pwrite"):
            with suppress(OSError):
                return self._appended(tensor)
        return tensor

    def _appended(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._file is None or self._used + tensor.nbytes > len(self._file.mapping):
            self._file = self._new_file(max(tensor.nbytes, _SPILL_FILE_BYTES))
        start = end = self._used
        # A full disk makes `pwrite` raise an error. A write through the mapping would kill the process.
        remaining = tensor.view(-1).view(torch.uint8).numpy().data
        while remaining:
            written = os.pwrite(self._descriptor, remaining, end)
            end += written
            remaining = remaining[written:]
        self._used = end + -end % _ALIGNMENT
        # Unlike a view, this has no base, which would make its fake tensor four times as slow to build.
        return self._file.elements(start, tensor.numel(), tensor.dtype).view(tensor.shape).data

    def _new_file(self, size: int) -> MappedFile:
        with tempfile.TemporaryFile(prefix="ptekit-") as file:
            file.truncate(size)
            mapped = MappedFile(file, is_writable=True)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(mapped, os.close, self._descriptor)
        self._used = 0
        with _lock:
            _spill_mappings.add(mapped.mapping)
        return mapped


def untouched_zeros(*shape: int) -> torch.Tensor:
    """Returns float32 zeros whose pages take no memory until they are written to."""
    nbytes = math.prod(shape) * torch.float32.itemsize
    if nbytes < _SMALLEST_MAPPED:
        return torch.zeros(shape, dtype=torch.float32)
    # The pages of a shared mapping would take memory once they are read.
    mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(mapping, dtype=torch.float32).view(shape).data


def release_pages(tensor: torch.Tensor) -> None:
    """Gives back a tensor's memory if it lies in a mapped file. Its next use reads the file again."""
    first = tensor.data_ptr()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    with _lock:
        addresses = list(_addresses.items())
    for mapping, address in addresses:
        start = first - address
        if 0 <= start < len(mapping):
            _release(mapping, start, start + max(last + 1, 0) * tensor.element_size())


def is_spilled(tensor: torch.Tensor) -> bool:
    """Says whether a tensor is one that a `Spill` has moved, or a view of one."""
    first = tensor.data_ptr()
    with _lock:
        return any(0 <= first - _addresses[mapping] < len(mapping) for mapping in _spill_mappings)


def release_spilled_pages() -> None:
    """Gives back the memory of every tensor that a `Spill` has moved."""
    with _lock:
        mappings = list(_spill_mappings)
    for mapping in mappings:
        _release(mapping, 0, len(mapping))


def _release(mapping: mmap.mmap, start: int, end: int) -> None:
    start -= start % _HUGE_PAGE
    end += -end % _HUGE_PAGE
    # A system that cannot do this drops the pages anyway, once memory runs short.
    if hasattr(mmap, "MADV_DONTNEED"):
        with suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
