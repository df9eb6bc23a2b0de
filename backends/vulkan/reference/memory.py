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
    def __init__(self, graph: Graph) -> None:
        # With every input at its bound, the runtime resizes nothing and trusts the declared shapes.
        self._is_exact = False
        self._always_resizes = any(call.name == READ_SIZE for call in graph.calls)
        self._shapes: dict[Tensor, tuple[int, ...]] = {}
        self._sizes: dict[SymInt, Any] = {}
        values = [*graph.inputs, *(value for call in graph.calls for value in (*call.reads(), *call.results))]
        self._weights = {x: x.read() for x in dict.fromkeys(values) if isinstance(x, Weight)}
        lengths: dict[Any, int] = {}
        for value in values:
            if isinstance(value, Tensor):
                lengths[_place(value)] = max(lengths.get(_place(value), 0), math.prod(value.bounds))
        # Every dtype of the GPU fits a float64 exactly.
        self._places = {
            place: torch.full((length,), math.nan, dtype=torch.float64) for place, length in lengths.items()
        }

    def set_inputs(self, inputs: Sequence[Tensor | SymInt], values: Sequence[Any]) -> None:
        self._is_exact = False
        for place, value in zip(inputs, values, strict=True):
            self.write(place, value)
        self._is_exact = not self._always_resizes and all(map(self._is_at_bound, inputs))

    def read(self, value: Any) -> Any:
        match value:
            case list():
                return [self.read(item) for item in value]
            case Tensor():
                shape = self._shapes.get(value, value.bounds)
                stored = self._places[_place(value)][: math.prod(shape)]
                return stored.view(shape).to(_computed_as(value.dtype), copy=True)
            case Weight():
                values = self._weights[value] if value in self._weights else value.read()
                return values.to(_computed_as(value.dtype))
            case SymInt():
                return self._sizes.get(value, bound(value.size))
        return value

    def write(self, place: Tensor | SymInt, value: Any) -> None:
        if isinstance(place, SymInt):
            self._sizes[place] = value
            return
        shape = tuple(value.shape)
        fits = len(shape) == place.rank and all(
            size <= limit for size, limit in zip(shape, place.bounds, strict=True)
        )
        if not fits or (self._is_exact and shape != place.bounds):
            raise PtekitError(f"a tensor of shape {list(shape)} is declared as {list(place.bounds)}")
        self._shapes[place] = shape
        self._places[_place(place)][: value.numel()] = value.reshape(-1).to(place.dtype)

    def spoil(self, tensor: Tensor) -> None:
        self._places[_place(tensor)].fill_(math.nan)

    def _is_at_bound(self, value: Tensor | SymInt) -> bool:
        if isinstance(value, Tensor):
            return self._shapes[value] == value.bounds
        return self._sizes[value] == bound(value.size)


def _computed_as(dtype: torch.dtype) -> torch.dtype:
    """Results are rounded when they are stored. PyTorch wants its indices in int64."""
    return {torch.float16: torch.float32, torch.int32: torch.int64}.get(dtype, dtype)


def _place(tensor: Tensor) -> Any:
    # State has a number only if it lends its shape to a call that allocates for itself.
    return tensor if tensor.memory is None or isinstance(tensor, State) else tensor.memory
