"""Makes the weights of a float model small."""
