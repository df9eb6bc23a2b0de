"""Runs a payload in PyTorch. It defines the arithmetic that `runtime/` matches bit for bit."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ptekit.backends.micronpu.instructions import (
    ADD_FRACTION_BITS,
    Instruction,
    Opcode,
    Operand,
    read_payload,
)
from ptekit.exir_ext.int8 import rescaled

# This is less than any int8 minus any zero point, so padding never wins a MAX_POOL.
_BELOW_ALL = -256


def run_payload(
    payload: bytes, named_data: Mapping[str, Any], arguments: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    header, instructions = read_payload(payload)
    scratch = torch.zeros(header.scratch_bytes, dtype=torch.int8)
    outputs = {}

    def region(operand: Operand) -> torch.Tensor:
        return scratch[operand.offset :][: math.prod(operand.shape)].view(*operand.shape)

    def read(operand: Operand) -> torch.Tensor:
        return region(operand).long() - operand.zero

    def constant(key: bytes, dtype: torch.dtype) -> torch.Tensor:
        return torch.frombuffer(bytearray(named_data[key.decode()]), dtype=dtype)

    for instruction in instructions:
        x = instruction.inputs[0]
        result = instruction.result
        if instruction.opcode == Opcode.STORE:
            shape = arguments[instruction.argument].shape
            outputs[instruction.argument] = (read(x).float() * x.factor).view(shape)
            continue
        if instruction.opcode == Opcode.LOAD:
            # A NaN becomes the least integer.
            steps = (arguments[instruction.argument] * result.factor).round().nan_to_num(-math.inf)
        else:
            biases, multipliers, shifts = (
                constant(instruction.table_key, torch.int32).view(-1, 3, 1, 1).unbind(1)
            )
            if instruction.opcode == Opcode.ADD:
                terms = rescaled(torch.cat([*map(read, instruction.inputs)], dim=1), multipliers, shifts)
                steps = rescaled(terms.sum(1), torch.tensor(1), torch.tensor(ADD_FRACTION_BITS))
            else:
                weight = constant(instruction.weight_key, torch.int8) if instruction.weight_key else None
                steps = rescaled(_reduce_windows(instruction, read(x), weight) + biases, multipliers, shifts)
        region(result).copy_((steps + result.zero).clamp(result.low, result.high).reshape(*result.shape))
    return [outputs[argument] for argument in sorted(outputs)]


def _reduce_windows(instruction: Instruction, x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    """Returns each window's accumulator. It computes in float64, which holds such integers exactly."""
    size, stride, padding, dilation = (
        tuple(getattr(instruction.window, name)) for name in ("size", "stride", "padding", "dilation")
    )
    _, channels, height, width = instruction.result.shape
    is_max = instruction.opcode == Opcode.MAX_POOL
    # The last window may reach past the end, by less than the stride beyond an even padding.
    margins = (padding[1], padding[1] + stride[1], padding[0], padding[0] + stride[0])
    padded = F.pad(x.double(), margins, value=_BELOW_ALL if is_max else 0)
    if weight is not None:
        filters = weight.double().view(channels, -1, *size)
        reduced = F.conv2d(padded, filters, stride=stride, dilation=dilation, groups=instruction.groups)
    elif is_max:
        reduced = F.max_pool2d(padded, size, stride, dilation=dilation)
    else:
        reduced = F.avg_pool2d(padded, size, stride, divisor_override=1)
    return reduced[..., :height, :width].long()
