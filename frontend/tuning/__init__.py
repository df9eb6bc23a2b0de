"""`ptekit tune`: times the equal forms of a model's calls, and writes a table of the fastest."""
