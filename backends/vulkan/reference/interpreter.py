"""Executes a payload call by call, keeping each tensor where the memory plan puts it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ptekit.backends.vulkan.deserialize import deserialize
from ptekit.backends.vulkan.graph import Constant, Graph, SymInt, Tensor
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.reference.functions import evaluate
from ptekit.exir_ext.channels import record_value
from ptekit.exir_ext.errors import PtekitError, first_line


@torch.no_grad()
def run_payload(payload: bytes, named_data: Mapping[str, bytes], arguments: Sequence[Any]) -> list[Any]:
    """`arguments` starts with the inputs. Whatever follows them is ignored."""
    graph = deserialize(payload, named_data)
    machine = _Machine(graph)
    # The runtime uploads weights once, when it loads the graph.
    uploads = [call for call in graph.calls if call.name == PREPACK]
    for call in uploads:
        machine.write(call.results[0], call.args[0].data)
    for value, given in zip(graph.inputs, arguments[: len(graph.inputs)], strict=True):
        machine.write(value, given)
    # With every input at its bound, the runtime resizes nothing and trusts the declared shapes.
    machine.is_exact = all(map(machine.is_at_bound, graph.inputs))

    for index, call in enumerate(graph.calls):
        if call.name == PREPACK:
            continue
        try:
            # A shader writes while it reads, so a result that shares an input's memory spoils that input.
            for result in call.results:
                machine.spoil(result)
            for result, value in zip(call.results, evaluate(call.name, machine.read(call.args)), strict=True):
                machine.write(result, value)
                record_value(value)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise PtekitError(f"call {index}, {call.name}, failed: {first_line(error)}") from error
    return machine.read(graph.outputs)


class _Machine:
    def __init__(self, graph: Graph) -> None:
        self.is_exact = False
        self._shapes: dict[Tensor, tuple[int, ...]] = {}
        self._sizes: dict[SymInt, Any] = {}
        lengths: dict[Any, int] = {}
        for value in (
            *graph.inputs,
            *(value for call in graph.calls for value in (*call.reads(), *call.results)),
        ):
            if isinstance(value, Tensor):
                lengths[_place(value)] = max(lengths.get(_place(value), 0), math.prod(value.bounds))
        # Every dtype of the GPU fits a float64 exactly.
        self._memory = {
            place: torch.full((length,), math.nan, dtype=torch.float64) for place, length in lengths.items()
        }

    def read(self, value: Any) -> Any:
        match value:
            case list():
                return [self.read(item) for item in value]
            case Tensor():
                shape = self._shapes.get(value, value.bounds)
                return (
                    self._memory[_place(value)][: math.prod(shape)].view(shape).to(_computed_as(value.dtype))
                )
            case Constant():
                return value.data.to(_computed_as(value.dtype))
            case SymInt():
                return self._sizes.get(value, value.size)
        return value

    def write(self, target: Tensor | SymInt, value: Any) -> None:
        if isinstance(target, SymInt):
            self._sizes[target] = value
            return
        shape = tuple(value.shape)
        fits = len(shape) == target.rank and all(
            size <= limit for size, limit in zip(shape, target.bounds, strict=True)
        )
        if not fits or (self.is_exact and shape != target.bounds):
            raise PtekitError(f"a tensor of shape {list(shape)} is declared as {list(target.bounds)}")
        self._shapes[target] = shape
        self._memory[_place(target)][: value.numel()] = value.reshape(-1).to(target.dtype)

    def spoil(self, target: Tensor | SymInt) -> None:
        if isinstance(target, Tensor):
            self._memory[_place(target)].fill_(math.nan)

    def is_at_bound(self, value: Tensor | SymInt) -> bool:
        return (
            self._shapes[value] == value.bounds
            if isinstance(value, Tensor)
            else self._sizes[value] == value.size
        )


def _computed_as(dtype: torch.dtype) -> torch.dtype:
    """Results are rounded when they are stored. PyTorch wants its indices in int64."""
    return {torch.float16: torch.float32, torch.int32: torch.int64}.get(dtype, dtype)


def _place(tensor: Tensor) -> Any:
    return tensor if tensor.memory is None else tensor.memory
