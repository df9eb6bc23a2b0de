"""Loads a sentence-transformers model, and wraps it as a module that takes tokens and a mask."""
