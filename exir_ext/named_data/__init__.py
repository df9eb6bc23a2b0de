"""Stores a delegate's weights outside its payload, as named data that the runtime looks up by key."""

from ptekit.exir_ext.named_data.store import NamedData

__all__ = ["NamedData"]
