"""Interval arithmetic on a functional graph: the least and the largest value that each tensor can hold."""

__all__: list[str] = []
