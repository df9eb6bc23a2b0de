"""ExecuTorch's XNNPACK backend under a name, for what the backends before it leave on the CPU."""

from ptekit.backends.xnnpack.backend import BACKEND

__all__ = ["BACKEND"]
