"""Loads a model from a hub, a Python file or a `.pt2`, with example inputs that suit it."""
