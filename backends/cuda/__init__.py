"""NVIDIA GPUs, through AOTInductor. It compiles for declared targets, and needs no GPU or driver."""

from ptekit.backends.cuda.backend import BACKEND, CudaBackend, CudaPartitioner

__all__ = ["BACKEND", "CudaBackend", "CudaPartitioner"]
