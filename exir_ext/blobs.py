"""A weight's bytes on their way to a file. Large ones wait on disk, so an export holds no second copy."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from ptekit.exir_ext.executorch_internals import file_backed_data

_LARGEST_IN_MEMORY = 1 << 20
_CHUNK_BYTES = 8 << 20


def blob_of(tensor: torch.Tensor) -> tuple[str, Any]:
    """The SHA-256 of a tensor's elements in order, and those bytes as ExecuTorch's named data takes them.

    It is a snapshot: the caller may change the weight afterwards.
    """
    if tensor.nbytes > _LARGEST_IN_MEMORY:
        try:
            return _on_disk(tensor)
        except OSError:
            # With no room there, memory will do.
            pass
    data = b"".join(_chunks(tensor))
    return hashlib.sha256(data).hexdigest(), data


def _on_disk(tensor: torch.Tensor) -> tuple[str, Any]:
    digest, (descriptor, path) = hashlib.sha256(), tempfile.mkstemp(prefix="ptekit-")
    try:
        with open(descriptor, "wb") as file:
            for chunk in _chunks(tensor):
                digest.update(chunk)
                file.write(chunk)
    except BaseException:
        os.unlink(path)
        raise
    return digest.hexdigest(), file_backed_data(path, digest.digest())


def _chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    rows = torch.atleast_1d(tensor.detach())
    for part in rows.split(max(1, _CHUNK_BYTES * len(rows) // rows.nbytes)) if rows.nbytes else ():
        yield part.contiguous().view(-1).view(torch.uint8).numpy().data
