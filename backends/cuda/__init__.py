"""The backend for NVIDIA GPUs. AOTInductor compiles for declared targets, with no GPU or driver."""

from ptekit.backends.cuda.backend import BACKEND, CudaBackend, CudaPartitioner

__all__ = ["BACKEND", "CudaBackend", "CudaPartitioner"]
