"""Reads photos, recordings, text and arrays, for every command that takes them."""
