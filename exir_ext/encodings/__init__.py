"""How a graph holds weights in few bits, and activations that are rounded to a grid."""
