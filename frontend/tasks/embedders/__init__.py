"""What loads a sentence-transformers model, and makes it a module of tokens and a mask."""
