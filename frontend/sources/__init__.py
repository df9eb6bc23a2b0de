"""Reads what the user gives: models, and the inputs to call them with."""
