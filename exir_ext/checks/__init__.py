"""The checks by which a file refuses invalid inputs, using nothing but ExecuTorch's runtime.

The runtime has no assertion, but its kernels check their arguments. So a check is a few instructions, the
last of which fails unless a condition holds, and nothing uses their results. `finding` gathers a method's
checks from its graph, and `assembly` adds them to the emitted program, where no pass can drop them as dead
code.
"""

__all__: list[str] = []
