"""The tensors of a folder's weight files, each of which is read only when it is asked for."""

from collections import UserDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.offload.mapped_files import Spill
from ptekit.frontend.sources.models.downloads import json_in, optional_file
from ptekit.frontend.sources.models.lazy_checkpoints import LazyFile

WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")


class Tensors(UserDict[str, Any]):
    """Maps names to tensors. It stores a tensor, or a function that reads one anew each time."""

    def __init__(self) -> None:
        super().__init__()
        # What the files say of their tensors.
        self.metadata: dict[str, str] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        stored = self.data[name]
        return stored if isinstance(stored, torch.Tensor) else stored()


@contextmanager
def open_shards(name: str, spill: Spill | None = None) -> Iterator[Tensors]:
    """Opens the weight files of a folder or a hub's model. With a `spill`, large float tensors are lazy."""
    import safetensors

    tensors = Tensors()
    with ExitStack() as files:
        for file in _shards_of(name):
            path = optional_file(name, file)
            if path is None:
                raise UsageError(f"hf:{name} lacks {file}, which its index names")
            if not file.endswith(".safetensors"):
                tensors.update(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
                continue
            # The pages of a mapping would stay in memory once they had been read.
            opener = partial(LazyFile, safetensors.safe_open, spill) if spill else safetensors.safe_open
            shard = files.enter_context(opener(path, framework="pt", backend="pread"))
            tensors.update({key: partial(shard.get_tensor, key) for key in sorted(shard.keys())})
            tensors.metadata |= shard.metadata() or {}
        yield tensors


def _shards_of(name: str) -> list[str]:
    for file in WEIGHTS_FILES:
        if optional_file(name, file):
            return [file]
        if index := json_in(name, f"{file}.index.json"):
            return sorted(set(index["weight_map"].values()))
    raise UsageError(f"hf:{name} has no {' or '.join(WEIGHTS_FILES)}, and no index of shards")
