"""Compiles Inductor's output to a shared library for each target, and caches the libraries."""
