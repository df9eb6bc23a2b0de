"""Keeps PyTorch's operators to the calling thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# The number of threads that PyTorch's operators had before they were kept to one.
_set_aside: ContextVar[int] = ContextVar("set_aside", default=1)


def available_threads() -> int:
    """Returns how many threads the user lets PyTorch use, even within `single_threaded_operators`."""
    return max(torch.get_num_threads(), _set_aside.get())


@contextmanager
def single_threaded_operators() -> Iterator[None]:
    """Turns off PyTorch's intra-op threads, for a loop of small operators or in a forked child.

    PyTorch waits for every thread after each operator, which is tens of times slower once another program has
    one of the cores. And OpenMP's threads do not survive a fork, so a child would wait for them forever.
    """
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    token = _set_aside.set(threads)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        _set_aside.reset(token)
