"""Triton kernels of our own.

Inductor pastes each into a file of its own, so they can use nothing of their modules but other kernels.
A kernel writes just the tensors whose names start with `Out`, which `seams.py` relies on.
"""
