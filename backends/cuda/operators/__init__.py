"""The functions that Inductor traces in place of ATen's and ptekit's operators."""
