"""Returns the C heap's free pages to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Gives back the holes that freed tensors have left between objects that are still in use.

    glibc keeps them, so a process that computes one weight after another would grow with each.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
