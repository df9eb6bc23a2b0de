"""Temporary replacements of the libraries' internals, for what no public hook reaches.

`patch.py` has the one way to make a replacement, and the other files here declare those of this layer.
The frontend and the CUDA backend each declare theirs in a module named `patches`.
"""
