"""Reads `.pte` and `.ptd` files from any exporter, even damaged ones, without loading their weights."""

__all__: list[str] = []
