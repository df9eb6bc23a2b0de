"""Layers that carry state from token to token outside attention, each as one chunk with no loop."""
