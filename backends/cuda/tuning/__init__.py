"""Tile sizes: the heuristics that choose them, and the problems on which `ptekit tune` times them."""
