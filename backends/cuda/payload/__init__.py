"""Writes and reads what a CUDA delegate stores: its payload, libraries and weights."""
