"""The smallest whole backend: add, mm and sin. `runtime/` is its C++ half."""

from ptekit.backends.demo.backend import BACKEND, BackendWithCompilerDemo, DemoPartitioner

__all__ = ["BACKEND", "BackendWithCompilerDemo", "DemoPartitioner"]
