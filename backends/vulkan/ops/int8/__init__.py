"""The lowering of calls that read and write int8 activations."""
