"""Re-exports the deferred imports, which are in `patches/lazy_imports.py`."""

from ptekit.exir_ext.patches.lazy_imports import defer_exir, defer_inductor

__all__ = ["defer_exir", "defer_inductor"]
