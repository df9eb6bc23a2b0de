"""Collects the named data of one delegate, under keys that follow from its content."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ptekit.exir_ext.executorch_internals import named_data_store
from ptekit.exir_ext.named_data.blobs import blob_of


class NamedData(Mapping[str, Any]):
    """A delegate's blobs, by key. Each starts at a multiple of `alignment` in its file.

    Equal bytes get equal keys, so a program stores them once, however many delegates and methods use them.
    """

    def __init__(self, alignment: int = 16) -> None:
        if alignment < 1:
            raise ValueError(f"an alignment is at least 1, and not {alignment}")
        self._alignment = alignment
        self._blobs: dict[str, Any] = {}
        # The name of the `.ptd` file of each blob that does not go into the program.
        self._files: dict[str, str] = {}

    def add(
        self,
        data: torch.Tensor | bytes | bytearray | memoryview,
        *,
        prefix: str = "",
        suffix: str = "",
        file: str | None = None,
    ) -> str:
        """Stores a copy of the data, and returns the key to write into the payload.

        A tensor is stored in row-major order, and a large one waits on disk until the program is saved. The
        key is the 64 hexadecimal digits of the bytes' SHA-256, between `prefix` and `suffix`. With `file`,
        the blob always goes into the `.ptd` file of that name.
        """
        if isinstance(data, torch.Tensor):
            digest, blob = blob_of(data)
        else:
            blob = data if isinstance(data, bytes) else memoryview(data).tobytes()
            digest = hashlib.sha256(blob).hexdigest()
        key = f"{prefix}{digest}{suffix}"
        self._blobs.setdefault(key, blob)
        if file is not None:
            self._files[key] = file
        return key

    def output(self) -> Any:
        """Returns the `data_store_output` of the delegate's `PreprocessResult`."""
        by_file: dict[str | None, dict[str, Any]] = defaultdict(dict)
        for key, blob in self._blobs.items():
            by_file[self._files.get(key)][key] = blob
        external = {file: blobs for file, blobs in by_file.items() if file is not None}
        return named_data_store(by_file[None], self._alignment, external)

    def __getitem__(self, key: str) -> Any:
        return self._blobs[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._blobs)

    def __len__(self) -> int:
        return len(self._blobs)
