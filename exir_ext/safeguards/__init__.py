"""What PyTorch's tracing or ExecuTorch would get wrong without a word: mended, refused or reported.

They hold for every backend, and in both flows as far as its hooks allow.
"""

__all__: list[str] = []
