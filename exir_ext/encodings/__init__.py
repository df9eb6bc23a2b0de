"""The representation in a graph of quantized weights and of fake-quantized activations."""
