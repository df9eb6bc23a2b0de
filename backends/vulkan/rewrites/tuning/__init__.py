"""The variants of a call that `ptekit tune` times, and how a call is described to the tuner."""
