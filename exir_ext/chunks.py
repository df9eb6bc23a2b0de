"""Works through a weight a few rows at a time, so that they stay in the processor's cache."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ptekit.exir_ext.child_processes import workers
from ptekit.exir_ext.threads import available_threads, single_threaded_operators

_Result = TypeVar("_Result")

_ELEMENTS_PER_CHUNK = 2**19
# More threads would mostly wait for Python's global interpreter lock.
_MOST_THREADS = 16
# A thread keeps no scratch buffer with more elements than this.
_LARGEST_SCRATCH = 2**21

_thread = threading.local()


def chunks(rows: int, width: int, elements: int = _ELEMENTS_PER_CHUNK) -> list[slice]:
    """Splits `rows` rows of this width into slices of about `elements` elements."""
    count = max(elements // width, 1)
    return [slice(start, start + count) for start in range(0, rows, count)]


def map_chunks(job: Callable[[slice], _Result], parts: list[slice]) -> list[_Result]:
    """Runs `job` on each chunk, in threads that each take whole chunks."""
    threads = min(available_threads(), len(parts), _MOST_THREADS)
    is_inferring = torch.is_inference_mode_enabled()

    def in_callers_mode(part: slice) -> _Result:
        with torch.inference_mode(is_inferring), torch.no_grad():
            return job(part)

    with single_threaded_operators():
        if threads <= 1:
            return list(map(in_callers_mode, parts))
        with workers(threads) as pool:
            return list(pool.map(in_callers_mode, parts))


def scratch(name: str, shape: Sequence[int]) -> torch.Tensor:
    """Returns uninitialized float32 memory, which is the caller's until this thread asks for `name` again.

    The allocator may give a freed chunk back to the system. The page faults of a new one then cost more than
    the arithmetic on it.
    """
    count = math.prod(shape)
    if count > _LARGEST_SCRATCH:
        return torch.empty(shape, dtype=torch.float32)
    buffers = vars(_thread)
    if name not in buffers or len(buffers[name]) < count:
        # An inference tensor could not be written to outside that mode.
        with torch.inference_mode(False):
            buffers[name] = torch.empty(count, dtype=torch.float32)
    return buffers[name][:count].view(shape)
