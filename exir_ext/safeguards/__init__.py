"""Fixes, refuses or reports what PyTorch's tracing or ExecuTorch would silently get wrong.

The safeguards apply to every backend, and to ExecuTorch's standard flow as far as its hooks allow.
"""

__all__: list[str] = []
