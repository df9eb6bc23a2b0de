"""Keeps weights in files while a model is exported, so that memory does not grow with the model."""
