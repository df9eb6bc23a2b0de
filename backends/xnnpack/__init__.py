"""Wraps ExecuTorch's XNNPACK backend, for what the backends before it leave on the CPU."""

from ptekit.backends.xnnpack.backend import BACKEND

__all__ = ["BACKEND"]
