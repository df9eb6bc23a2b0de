"""The demo backend's payload: ExecuTorch's demo text format, with operand slots after each debug handle.

    1version:0#op:demo::aten.add.Tensor, numel:4, dtype:torch.float32<debug_handle>1 in:0 1 out:2#

Slots count the delegate's inputs, then its outputs, then values that only it sees.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ptekit.exir_ext.channels import record_value

_INSTRUCTION = re.compile(r"op:demo::([^,]+),[^#]* in:([\d ]+) out:(\d+)#")

OPERATORS: dict[str, Callable[..., torch.Tensor]] = {
    "aten.add.Tensor": torch.add,
    "aten.mm.default": torch.mm,
    "aten.sin.default": torch.sin,
}


@dataclass(frozen=True)
class Instruction:
    operator: str
    # The number of elements in the result. With dynamic shapes, it is the upper bound.
    numel: int
    debug_handle: int
    # The slots of the operands, and the slot of the result.
    reads: list[int]
    writes: int

    def __str__(self) -> str:
        return (
            f"op:demo::{self.operator}, numel:{self.numel}, dtype:torch.float32"
            f"<debug_handle>{self.debug_handle} in:{' '.join(map(str, self.reads))} out:{self.writes}#"
        )


def write_blob(instructions: Sequence[Instruction]) -> bytes:
    return f"{len(instructions)}version:0#{''.join(map(str, instructions))}".encode()


def run_blob(
    blob: bytes, named_data: Mapping[str, bytes], arguments: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Does in PyTorch what `runtime/` does in C++."""
    slots = dict(enumerate(arguments))
    outputs = []
    for operator, reads, writes in _INSTRUCTION.findall(blob.decode()):
        operands = [slots[int(slot)] for slot in reads.split()]
        result_slot = int(writes)
        slots[result_slot] = OPERATORS[operator](*operands)
        record_value(slots[result_slot])
        if result_slot < len(arguments):
            outputs.append(result_slot)
    return [slots[slot] for slot in sorted(outputs)]
