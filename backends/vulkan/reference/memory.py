"""Keeps each tensor where the memory plan puts it, so that a mistake in the plan gives wrong numbers."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Graph, State, SymInt, Tensor, Weight
from ptekit.backends.vulkan.kernels.sizes import READ_SIZE
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph.sizes import bound


class Memory:
    """The interpreter's values, with one flat array for each allocation of the memory plan."""

    def __init__(self, graph: Graph) -> None:
        # With every input at its bound, the runtime resizes nothing and trusts the declared shapes.
        self._shapes_must_match = False
        self._always_resizes = any(call.name == READ_SIZE for call in graph.calls)
        self._shapes: dict[Tensor, tuple[int, ...]] = {}
        self._sizes: dict[SymInt, Any] = {}
        values = [*graph.inputs, *(value for call in graph.calls for value in (*call.reads(), *call.results))]
        self._weights = {x: x.read() for x in dict.fromkeys(values) if isinstance(x, Weight)}
        lengths: dict[Tensor | int, int] = {}
        for value in values:
            if isinstance(value, Tensor):
                allocation = _allocation_of(value)
                lengths[allocation] = max(lengths.get(allocation, 0), math.prod(value.bounds))
        # Every dtype of the GPU fits a float64 exactly.
        self._allocations = {
            allocation: torch.full((length,), math.nan, dtype=torch.float64)
            for allocation, length in lengths.items()
        }

    def set_inputs(self, inputs: Sequence[Tensor | SymInt], values: Sequence[Any]) -> None:
        self._shapes_must_match = False
        for destination, value in zip(inputs, values, strict=True):
            self.write(destination, value)
        self._shapes_must_match = not self._always_resizes and all(map(self._is_at_bound, inputs))

    def read(self, value: Any) -> Any:
        match value:
            case list():
                return [self.read(item) for item in value]
            case Tensor():
                shape = self._shapes.get(value, value.bounds)
                stored = self._allocations[_allocation_of(value)][: math.prod(shape)]
                return stored.view(shape).to(_computed_as(value.dtype), copy=True)
            case Weight():
                values = self._weights[value] if value in self._weights else value.read()
                return values.to(_computed_as(value.dtype))
            case SymInt():
                return self._sizes.get(value, bound(value.size))
        return value

    def write(self, destination: Tensor | SymInt, value: Any) -> None:
        if isinstance(destination, SymInt):
            self._sizes[destination] = value
            return
        shape = tuple(value.shape)
        fits = len(shape) == destination.rank and all(
            size <= limit for size, limit in zip(shape, destination.bounds, strict=True)
        )
        if not fits or (self._shapes_must_match and shape != destination.bounds):
            raise PtekitError(f"a tensor of shape {list(shape)} is declared as {list(destination.bounds)}")
        self._shapes[destination] = shape
        self._allocations[_allocation_of(destination)][: value.numel()] = value.reshape(-1).to(
            destination.dtype
        )

    def poison(self, tensor: Tensor) -> None:
        """Fills the tensor's whole allocation with NaN."""
        self._allocations[_allocation_of(tensor)].fill_(math.nan)

    def _is_at_bound(self, value: Tensor | SymInt) -> bool:
        if isinstance(value, Tensor):
            return self._shapes[value] == value.bounds
        return self._sizes[value] == bound(value.size)


def _computed_as(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which the interpreter computes with such a tensor.

    An fp16 result is rounded only when it is stored, and PyTorch wants its indices in int64.
    """
    return {torch.float16: torch.float32, torch.int32: torch.int64}.get(dtype, dtype)


def _allocation_of(tensor: Tensor) -> Tensor | int:
    """Returns the key of a tensor's allocation: its number if that is shared, or else the tensor itself."""
    # State has a number only if a call takes just its shape, and allocates the real memory for itself.
    return tensor if tensor.memory is None or isinstance(tensor, State) else tensor.memory
