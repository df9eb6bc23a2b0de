"""Measures the memory that a process holds between the steps of an export."""

import ctypes
import gc
import re
from pathlib import Path

from ptekit.exir_ext.channels import announce


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def most_growth(work):
    """Returns the most further bytes that are resident at any step that `work` announces."""
    gc.collect()
    before = resident_bytes()
    during = []
    with announce.listening(lambda _: during.append(resident_bytes())):
        work()
    return max(during) - before
