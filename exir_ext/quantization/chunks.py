"""Works through a weight a few rows at a time, so that they stay in the processor's cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from ptekit.exir_ext.children import workers

_Result = TypeVar("_Result")

_ELEMENTS = 2**17
# More would mostly wait for Python's lock.
_MOST_THREADS = 4


def chunks(rows: int, width: int, elements: int = _ELEMENTS) -> list[slice]:
    count = max(elements // width, 1)
    return [slice(start, start + count) for start in range(0, rows, count)]


@contextmanager
def unshared_operators() -> Iterator[None]:
    """For loops of small operators, which PyTorch would share out, waiting for every thread after each.

    That is tens of times slower once another program has one of the cores.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def map_chunks(job: Callable[[slice], _Result], parts: list[slice]) -> list[_Result]:
    """Each thread takes whole chunks."""
    threads, is_inferring = min(torch.get_num_threads(), _MOST_THREADS), torch.is_inference_mode_enabled()

    def in_callers_mode(part: slice) -> _Result:
        with torch.inference_mode(is_inferring), torch.no_grad():
            return job(part)

    with unshared_operators(), workers(threads) as pool:
        return list(pool.map(in_callers_mode, parts))
