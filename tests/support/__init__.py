"""Helpers that tests share: ways to lower a model, ways to run the result, and models to try them on."""
