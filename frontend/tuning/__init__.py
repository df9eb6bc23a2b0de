"""`ptekit tune`, which times the variants of a model's calls and writes a table of the fastest."""
