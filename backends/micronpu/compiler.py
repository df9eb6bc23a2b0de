"""Compiles a partition: it orders the operations, places their tensors, and assembles the instructions."""

from collections.abc import Mapping, Sequence

import torch
from executorch.exir.backend.backend_details import PreprocessResult
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.micronpu.instructions import (
    ADD_FRACTION_BITS,
    ALIGNMENT,
    Instruction,
    Opcode,
    Operand,
    Window,
    write_payload,
)
from ptekit.backends.micronpu.kernels import Shape
from ptekit.backends.micronpu.lowering import Operation, Tensor, lower_calls
from ptekit.exir_ext import graph, int8, memory
from ptekit.exir_ext.backend import PtekitError
from ptekit.exir_ext.named_data import NamedData


def overflow(
    nodes: Sequence[Node], constants: Mapping[Node, torch.Tensor], scratch_bytes: int
) -> dict[Node, str]:
    """If a partition does not fit, returns the call at which the most bytes are alive, with the reason."""
    operations, arena = _plan(lower_calls(nodes, constants, scratch_bytes))
    if arena.size <= scratch_bytes:
        return {}
    live = _live_bytes(operations)
    peak = operations[live.index(max(live))].call.node
    needs = f"with the tensors that are alive across it, it needs {arena.size:,} bytes"
    return {peak: f"{needs}, and the scratch memory has {scratch_bytes:,}"}


def compile_partition(program: ExportedProgram, scratch_bytes: int) -> PreprocessResult:
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    outputs = graph.outputs(program.graph)
    operations, arena = _plan(lower_calls(calls, graph.constants(program), scratch_bytes))
    if arena.size > scratch_bytes or len(set(outputs) & set(calls)) < len(outputs):
        raise PtekitError(
            "a micronpu delegate fits its scratch memory, and computes each output: use MicroNpuPartitioner"
        )

    data = NamedData(ALIGNMENT)
    arguments = [*graph.user_inputs(program), *outputs]
    instructions = [_assemble(operation, arena.offsets, arguments, data) for operation in operations]
    handles = (graph.debug_handles(operation.call.node) for operation in operations)
    return PreprocessResult(
        processed_bytes=write_payload(instructions, arena.size),
        debug_handle_map=dict(enumerate(handles)),
        data_store_output=data.output(),
    )


def _plan(operations: list[Operation]) -> tuple[list[Operation], memory.Arena[Tensor]]:
    stores = [operation for operation in operations if operation.kernel.opcode is Opcode.STORE]
    operations = memory.schedule(operations, stores, lambda order: max(_live_bytes(order)))
    return operations, memory.plan_arena(_lifetimes(operations), ALIGNMENT)


def _lifetimes(operations: Sequence[Operation]) -> dict[Tensor, memory.Lifetime]:
    return memory.lifetimes(operations, lambda tensor: tensor.size)


def _live_bytes(operations: Sequence[Operation]) -> list[int]:
    return memory.live_bytes(_lifetimes(operations).values(), len(operations))


def _assemble(
    operation: Operation, offsets: Mapping[Tensor, int], arguments: list[Node], data: NamedData
) -> Instruction:
    kernel = operation.kernel

    def operand(tensor: Tensor, shape: Shape) -> Operand:
        scale, zero, low, high = tensor.grid
        factor = 1 / scale if kernel.opcode is Opcode.LOAD else scale
        return Operand(offsets[tensor], shape, zero, low, high, factor)

    position = arguments.index(operation.argument) if operation.argument else 0
    instruction = Instruction(kernel.opcode, position, kernel.groups)
    instruction.window = Window(kernel.size, kernel.stride, kernel.padding, kernel.dilation)
    instruction.inputs = tuple(operand(tensor, kernel.input_shape) for tensor in operation.inputs)
    if operation.result:
        instruction.result = operand(operation.result, kernel.result_shape)
    if not (operation.inputs and operation.result):
        return instruction

    grid = operation.result.grid
    if layer := operation.call.layer:
        weight, bias, ratios = layer.weights(operation.inputs[0].grid, grid)
        instruction.weight_key = data.add(weight).encode()
    else:
        factor = 2**ADD_FRACTION_BITS if kernel.opcode is Opcode.ADD else 1 / kernel.divisor
        scales = torch.tensor([x.grid.scale for x in operation.inputs], dtype=torch.float64)
        ratios = scales * factor / grid.scale
        bias = torch.zeros_like(ratios, dtype=torch.int32)
    instruction.table_key = data.add(torch.stack([bias, *int8.fixed_point(ratios)], dim=1)).encode()
    return instruction
