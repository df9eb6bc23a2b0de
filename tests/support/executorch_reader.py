"""Looks inside a program with ExecuTorch's own reader, which shares no code with ptekit's."""

from typing import Any

from executorch.exir._serialize._program import deserialize_pte_binary


def parse_pte(buffer: bytes) -> Any:
    """Parses a `.pte` into an object with `program`, `mutable_data` and `named_data`."""
    return deserialize_pte_binary(buffer)


def named_blobs(store: Any) -> dict[str, bytes]:
    """Returns the blobs that a named data store holds for the `.pte` itself, by key."""
    entries = store.pte_data if store else {}
    return {key: store.buffers[entry.buffer_index] for key, entry in entries.items()}
