"""A delegate's payload: writing it, reading it, and describing what it holds."""
