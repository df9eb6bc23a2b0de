"""ptekit's own Triton kernels.

Inductor pastes each into a file of its own, so a kernel can use nothing from its module but other kernels.
That text goes into the library, from `def` on. So any edit to it, even to a comment, changes exported files.
A kernel writes only the tensors whose names start with `Out`, which `inductor/patches.py` relies on.
"""
