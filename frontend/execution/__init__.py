"""Loads a program, runs it on the real runtime or an interpreter, and compares its results."""
