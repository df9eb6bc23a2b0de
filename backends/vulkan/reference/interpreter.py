"""Executes a graph call by call, with each kernel's reference function."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from ptekit.backends.vulkan.ir import Call, Graph
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.payload.deserialize import deserialize
from ptekit.backends.vulkan.reference.memory import Memory
from ptekit.exir_ext.backend import LoadingRunner
from ptekit.exir_ext.channels import record_value
from ptekit.exir_ext.errors import PtekitError, first_line
from ptekit.exir_ext.graph.operators import call_in_order, find_overload

# Dequantized weights are cached up to this size. The rest are dequantized again on every run.
_MOST_DECODED_BYTES = 2**31


class Interpreter:
    """A loaded graph. Like the runtime, it uploads weights and state once, and keeps them between calls."""

    @torch.no_grad()
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._memory = Memory(graph)
        self._decoded: dict[Call, Mapping[str, Any]] = {}
        self._cache_bytes_left = _MOST_DECODED_BYTES
        for index, call in enumerate(graph.calls):
            if call.name == PREPACK:
                self._execute(index, call)

    @classmethod
    def load(cls, payload: bytes, named_data: Mapping[str, bytes]) -> Self:
        return cls(deserialize(payload, named_data))

    @torch.no_grad()
    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        """Runs the graph. `arguments` starts with the inputs, and whatever follows them is ignored."""
        graph = self._graph
        self._memory.set_inputs(graph.inputs, arguments[: len(graph.inputs)])
        for index, call in enumerate(graph.calls):
            if call.name != PREPACK:
                for value in self._execute(index, call):
                    record_value(value)
        return self._memory.read(graph.outputs)

    def _execute(self, index: int, call: Call) -> Sequence[Any]:
        try:
            # A shader writes while it reads, so a result that shares an input's memory corrupts that input.
            for result in call.tensor_results:
                self._memory.poison(result)
            computed = self._evaluate(call)
            values = computed if isinstance(computed, tuple) else (computed,)
            for destination, value in zip(call.writes(), values, strict=True):
                self._memory.write(destination, value)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise PtekitError(f"call {index}, {call.name}, failed: {first_line(error)}") from error
        return values

    def _evaluate(self, call: Call) -> Any:
        args = {name: self._memory.read(arg) for name, arg in call.args.items()}
        kernel = KERNELS.get(call.name)
        if not kernel or args.keys() != kernel.parameters.keys():
            # This is another exporter's call. It is taken to mean what ATen's operator of that name does.
            return call_in_order(find_overload(call.name), list(args.values()))
        decoded = self._decoded.get(call)
        if decoded is None and kernel.decoded_weights:
            decoded = kernel.decoded_weights(**args)
            self._cache_bytes_left -= sum(weight.nbytes for weight in decoded.values())
            if self._cache_bytes_left >= 0:
                self._decoded[call] = decoded
        return kernel.reference(**{**args, **(decoded or {})})


# Runs a payload from its initial state, given its named data and arguments. `run_payload.load` returns an
# interpreter that keeps the state.
run_payload = LoadingRunner(Interpreter.load)
