"""Quantizes the weights of a float model, and optionally its activations."""
