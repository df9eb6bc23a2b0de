"""`ptekit run`: uses a file for the task that it was exported for."""
