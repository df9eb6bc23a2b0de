"""What ptekit stores in and beside a program. `reader.py` is the one reader of a program's records."""
