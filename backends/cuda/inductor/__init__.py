"""Runs AOTInductor for a declared GPU, to get Triton kernels and the C++ wrapper that launches them."""
