"""Model in, file out: loading, lowering, saving and the command line."""
