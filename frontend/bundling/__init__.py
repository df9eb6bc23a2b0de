"""`ptekit bundle`, which writes a folder that checks and times programs on a machine with no Python."""
