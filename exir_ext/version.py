"""The version of ptekit."""

__version__ = "0.1.0"
