"""Lowers a partition's calls to operations on int8 tensors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch.fx import Node

from ptekit.backends.micronpu.instructions import ADD_FRACTION_BITS, Opcode
from ptekit.backends.micronpu.kernels import Kernel, elementwise, kernel_for
from ptekit.exir_ext import graph, int8
from ptekit.exir_ext.backend import PtekitError
from ptekit.exir_ext.rules import Refusal, require

# An ADD's multipliers hold no larger ratio of an operand's scale to the result's.
_LARGEST_ADD_RATIO = 2 ** (30 - ADD_FRACTION_BITS)


@dataclass(frozen=True)
class Call:
    """All that is known of a call before any weight is read. The verdict accepts a call that has this."""

    node: Node
    kernel: Kernel
    grids: int8.CallGrids
    layer: int8.Int8Layer | None

    @classmethod
    def of(cls, node: Node, constants: Mapping[Node, torch.Tensor], scratch_bytes: int) -> Self:
        kernel = kernel_for(node, scratch_bytes)
        grids = int8.grids_of(node)
        has_constant = any(x in constants or int8.is_quantized_weight(x) for x in int8.activations_of(node))
        require(not has_constant, "it reads a constant that is no layer's weight")
        if kernel.opcode is Opcode.ADD:
            ratio = max(grid.scale for grid in grids.inputs) / grids.result.scale
            require(ratio < _LARGEST_ADD_RATIO, "its result's range is too narrow beside its operands'")
        layer = int8.Int8Layer.of(node, constants) if kernel.opcode is Opcode.CONVOLVE else None
        return cls(node, kernel, grids, layer)


@dataclass(frozen=True, eq=False)
class Tensor:
    """An activation in the scratch memory. It has no shape, so a reshape costs nothing."""

    size: int
    grid: int8.Grid


@dataclass(frozen=True, eq=False)
class Operation:
    """An instruction with no addresses yet. It is a `memory.Step`."""

    # The call that it serves.
    call: Call
    kernel: Kernel
    inputs: Sequence[Tensor] = ()
    result: Tensor | None = None
    # The input or the output of the partition that a LOAD or a STORE moves.
    argument: Node | None = None

    def reads(self) -> Iterable[Tensor]:
        return self.inputs

    def writes(self) -> Iterable[Tensor]:
        return [self.result] if self.result else []


def lower_calls(
    nodes: Sequence[Node], constants: Mapping[Node, torch.Tensor], scratch_bytes: int
) -> list[Operation]:
    """Returns the calls' operations, with a LOAD for what enters them and a STORE for what leaves."""
    members = set(nodes)
    operations: list[Operation] = []
    tensors: dict[Node, Tensor] = {}
    loaded: dict[tuple[Node, int8.Grid], Tensor] = {}

    def operand(call: Call, x: Node, grid: int8.Grid) -> Tensor:
        """Returns an earlier result, or loads one of the delegate's inputs on this grid."""
        if x in tensors:
            return tensors[x]
        if (x, grid) not in loaded:
            kernel = elementwise(Opcode.LOAD, call.kernel.input_shape)
            loaded[x, grid] = Tensor(math.prod(kernel.result_shape), grid)
            operations.append(Operation(call, kernel, result=loaded[x, grid], argument=x))
        return loaded[x, grid]

    for node in nodes:
        if int8.is_quantized_weight(node):
            continue
        try:
            call = Call.of(node, constants, scratch_bytes)
        except Refusal as refusal:
            raise PtekitError(f"cannot lower {graph.describe(node)}: {refusal}") from None
        sources = zip(int8.activations_of(node), call.grids.inputs, strict=True)
        operands = [operand(call, x, grid) for x, grid in sources]
        grid = call.grids.result.clamped(*call.kernel.bounds)
        if call.kernel.opcode is Opcode.RESCALE and operands[0].grid == grid:
            tensors[node] = operands[0]
        else:
            tensors[node] = Tensor(math.prod(call.kernel.result_shape), grid)
            operations.append(Operation(call, call.kernel, operands, tensors[node]))
        if not members.issuperset(node.users):
            store = elementwise(Opcode.STORE, call.kernel.result_shape)
            operations.append(Operation(call, store, [tensors[node]], argument=node))
    return operations
