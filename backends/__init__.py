"""One backend a directory. Each exports its record as BACKEND."""
