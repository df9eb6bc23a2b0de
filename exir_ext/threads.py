"""Keeps PyTorch's operators to the calling thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def single_threaded_operators() -> Iterator[None]:
    """Turns off PyTorch's intra-op threads, for a loop of small operators or in a forked child.

    PyTorch waits for every thread after each operator, which is tens of times slower once another program has
    one of the cores. And OpenMP's threads do not survive a fork, so a child would wait for them forever.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
