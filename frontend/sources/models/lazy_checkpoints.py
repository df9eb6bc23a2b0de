"""Has transformers load a model whose large weights stay in its safetensors files."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ptekit.exir_ext.offload.lazy_tensor import LazyTensor
from ptekit.exir_ext.offload.linear import LARGE_WEIGHT
from ptekit.exir_ext.offload.mapped_files import MappedFile, Spill
from ptekit.frontend.patches import OPEN_SAFETENSORS

# Float32 holds every value of these dtypes.
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# A file starts with the length of its header, in this many bytes.
_LENGTH_BYTES = 8


@contextmanager
def weights_left_in_files() -> Iterator[None]:
    """Makes the large float weights that transformers loads within the block lazy float32 tensors.

    The library still finds the shards, and renames, merges and ties the weights.
    """
    with OPEN_SAFETENSORS.applied(partial(LazyFile, OPEN_SAFETENSORS.original(), Spill())):
        yield


class LazyFile:
    """Stands in for an open safetensors file. The library's own reader validates it, and reads the rest."""

    def __init__(self, safe_open: Any, spill: Spill, path: str, **settings: Any) -> None:
        # Its own mapping would be a private one, which counts as memory whether it is read or not.
        self._reader = safe_open(path, **{**settings, "backend": "pread"})
        self._spill = spill
        with open(path, "rb") as file:
            header_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            self._entries = json.loads(file.read(header_length))
            self._file = MappedFile(file)
        self._data_start = _LENGTH_BYTES + header_length

    def get_slice(self, name: str) -> Any:
        lazy = self._lazy(name)
        return self._reader.get_slice(name) if lazy is None else lazy

    def get_tensor(self, name: str) -> torch.Tensor:
        lazy = self._lazy(name)
        return self._reader.get_tensor(name) if lazy is None else lazy

    def _lazy(self, name: str) -> LazyTensor | None:
        entry = self._entries[name]
        dtype = _DTYPES.get(entry["dtype"])
        count = math.prod(entry["shape"])
        offset = self._data_start + entry["data_offsets"][0]
        if dtype is None or count < LARGE_WEIGHT or offset % dtype.itemsize:
            return None
        return LazyTensor.of(self._file.elements(offset, count, dtype).view(entry["shape"]), self._spill)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def __enter__(self) -> "LazyFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._reader.__exit__(*exception)
