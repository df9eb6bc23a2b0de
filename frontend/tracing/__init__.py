"""Turns what the user gave into an ExportedProgram per method, and checks that it does what the model does."""
