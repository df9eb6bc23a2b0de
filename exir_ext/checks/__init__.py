"""The checks by which a file refuses invalid inputs, with nothing but ExecuTorch's runtime to run it.

The runtime has no assertion, but its kernels check their arguments. So a check is a few instructions whose
last one fails unless a condition holds, and whose results feed nothing. `finding` gathers a method's checks
from its graph, and `assembly` adds them to the emitted program, where no pass can drop them as dead code.
"""

__all__: list[str] = []
