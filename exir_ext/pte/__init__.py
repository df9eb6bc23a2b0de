"""Reads `.pte` and `.ptd` files, whoever wrote them and however damaged, without loading their weights."""

__all__: list[str] = []
