"""Decides which compiled parts a library holds, and in which order a call runs them."""
