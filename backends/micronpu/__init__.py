"""An imaginary int8-only accelerator with a fixed scratch memory. It uses only ptekit's public names."""

from ptekit.backends.micronpu.backend import BACKEND, MicroNpuBackend, MicroNpuPartitioner

__all__ = ["BACKEND", "MicroNpuBackend", "MicroNpuPartitioner"]
