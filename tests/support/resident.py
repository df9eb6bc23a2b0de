"""Measures the memory that a process holds between the steps of an export."""

import gc
import re
from pathlib import Path

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.offload.heap import release_freed_memory


def resident_bytes():
    release_freed_memory()
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def most_growth(work):
    """Returns the most further bytes that are resident at any step that `work` announces."""
    gc.collect()
    before = resident_bytes()
    during = []
    with announce.listening(lambda _: during.append(resident_bytes())):
        work()
    return max(during) - before
