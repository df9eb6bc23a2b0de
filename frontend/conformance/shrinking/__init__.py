"""Shrinks a wrong case to a short script that is wrong in the same way."""
