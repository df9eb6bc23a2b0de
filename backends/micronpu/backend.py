"""The record that describes the micronpu backend to ptekit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.micronpu.compiler import compile_partition, overflow
from ptekit.backends.micronpu.instructions import SCRATCH_BYTES, Opcode, read_payload
from ptekit.backends.micronpu.kernels import RULES, kernel_for
from ptekit.backends.micronpu.lowering import Call
from ptekit.backends.micronpu.reference import run_payload
from ptekit.exir_ext import int8, transforms
from ptekit.exir_ext.backend import (
    Backend,
    Int8Costs,
    NativeParts,
    Options,
    PayloadCall,
    PayloadFacts,
    Preprocessor,
    Verdict,
    find_built_runtime,
    option,
)
from ptekit.exir_ext.graph import aten_op
from ptekit.exir_ext.partition import SharedPartitioner
from ptekit.exir_ext.rules import Refusal

_APPROXIMATION = "it computes in integers, so a result may be one step from the float computation's"


def _scratch_bytes(value: Any) -> int:
    if not (str(value).isdecimal() and 0 < int(value) <= SCRATCH_BYTES):
        raise ValueError(f"expected a number of bytes, up to {SCRATCH_BYTES}")
    return int(value)


@dataclass(frozen=True)
class MicroNpuOptions(Options):
    scratch_bytes: int = option(SCRATCH_BYTES, _scratch_bytes, "how much of the scratch memory to use")


def verdict(node: Node, constants: Mapping[Node, torch.Tensor], options: MicroNpuOptions) -> Verdict:
    if int8.is_quantized_weight(node):
        return Verdict(True, "it goes wherever its layer goes")
    is_permute = aten_op(node) is torch.ops.aten.permute.default
    if is_permute and len(node.users) == 1 and int8.is_quantized_weight(node.args[0]):
        # A refused linear layer is decomposed, and then its weight's transpose should give the same reason.
        (matmul,) = node.users
        reason = _try_lowering(matmul, constants, options).reason
        return Verdict(False, reason)
    return _try_lowering(node, constants, options)


@RULES.verdict_by_trial
def _try_lowering(node: Node, constants: Mapping[Node, torch.Tensor], options: MicroNpuOptions) -> Verdict:
    call = Call.of(node, constants, options.scratch_bytes)
    approximations = () if call.kernel.opcode in (Opcode.RESCALE, Opcode.MAX_POOL) else (_APPROXIMATION,)
    return Verdict(True, "the micronpu backend has a kernel for it", approximations)


def _has_kernel(call: int8.Int8Call) -> bool:
    """Says whether quantization should give a call int8 tensors."""
    try:
        kernel_for(call.node, SCRATCH_BYTES)
    except Refusal:
        return False
    return True


@final
class MicroNpuBackend(Preprocessor, BackendDetails):
    options = MicroNpuOptions

    @staticmethod
    def build(program: ExportedProgram, options: MicroNpuOptions) -> PreprocessResult:
        return compile_partition(program, options.scratch_bytes)


def describe(payload: memoryview, _: Mapping[str, memoryview], __: Sequence[Any]) -> PayloadFacts:
    header, instructions = read_payload(payload)
    keys = (key.decode() for each in instructions for key in (each.weight_key, each.table_key) if key)
    calls = []
    for index, instruction in enumerate(instructions):
        written = "float32" if instruction.opcode == Opcode.STORE else f"int8{list(instruction.result.shape)}"
        calls.append(PayloadCall(Opcode(instruction.opcode).name.lower(), written, identifier=index))
    return PayloadFacts(
        summary=f"{len(instructions)} instructions, in {header.scratch_bytes:,} bytes of scratch memory",
        calls=calls,
        working_bytes=header.scratch_bytes,
        data_keys=list(dict.fromkeys(keys)),
        approximations={int8.INT8_ARITHMETIC: 5e-2},
        has_state=False,
    )


BACKEND = Backend(
    name="micronpu",
    summary="an imaginary int8 accelerator with 512 KiB of scratch memory, as an example",
    details=MicroNpuBackend,
    transforms=[
        transforms.remove_clones,
        transforms.adopt_quantized_activations,
        transforms.adopt_quantized_weights,
        transforms.fold_clamps_into_grids,
        transforms.fold_constants,
        transforms.fold_batch_norm,
        transforms.drop_dead_code,
    ],
    verdict=verdict,
    refuse_in_partition=lambda nodes, constants, options: overflow(nodes, constants, options.scratch_bytes),
    int8_costs=Int8Costs.integer_only(_has_kernel),
    # Converting a float costs about a multiplication, so a partition that only rounds stays on the CPU.
    crossing_cost=lambda size: size // 4,
    run_payload=run_payload,
    describe=describe,
    find_runtime=lambda: find_built_runtime("micronpu"),
    native_parts=lambda: NativeParts(sources=sorted(Path(__file__).with_name("runtime").glob("*.cpp"))),
)


@final
class MicroNpuPartitioner(SharedPartitioner):
    backend = BACKEND
