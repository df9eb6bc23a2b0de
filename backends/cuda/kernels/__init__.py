"""Triton kernels of our own."""
