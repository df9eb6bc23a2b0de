"""Saves a tokenizer so that ExecuTorch's C++ tokenizers read it, and checks that they give the same ids."""
