"""Runs the user's model in eager PyTorch without changing it."""
