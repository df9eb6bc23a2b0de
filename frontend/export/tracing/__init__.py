"""Turns what the user gave into an ExportedProgram per method, and checks it against the model."""
