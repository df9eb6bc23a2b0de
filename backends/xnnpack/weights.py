"""Converts quantized weights to the forms that XNNPACK's kernels take: symmetric, with positive scales."""

from dataclasses import dataclass

import torch
from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNDatatype

from ptekit.backends.xnnpack.kernels import group_size
from ptekit.backends.xnnpack.subgraph import FLOAT32, Constant
from ptekit.exir_ext.encodings.grid import Grid
from ptekit.exir_ext.encodings.packed import Packed, fits_fp16, pack_integers, unpack_integers
from ptekit.exir_ext.int8.layers import int32_bias

# XNNPACK refuses a scale that is not a normal number. Integers with a scale below this count as zeros.
_LEAST_SCALE = 2.0**-100


@dataclass(frozen=True)
class IntegerWeight:
    """A linear layer's weight, which is `integers` plus an offset for each group of each row."""

    integers: Constant
    # It has a row for each output and a column for each group. It is None if all the offsets are zero.
    offsets: Constant | None


def fp16_weight(weight: torch.Tensor) -> Constant:
    return Constant(XNNDatatype.xnn_datatype_fp16, weight.shape, weight.half())


def integer_weight(weight: Packed) -> IntegerWeight:
    """Moves a weight's zero points and the signs of its scales into offsets.

    With a negative scale s, an integer q stands for |s| * (-q - 1) + |s|, and -q - 1 has the range of q.
    """
    assert weight.scales is not None
    rows, width = weight.shape
    group = group_size(weight)
    integers = unpack_integers(weight.values)
    stored_group = integers.shape[1] // weight.scales.shape[1]
    # A last group that was padded becomes several smaller ones, and so do all the others.
    stored_columns = torch.arange(0, width, group or width) // stored_group
    scales = weight.scales[:, stored_columns]
    zeros = torch.zeros_like(scales) if weight.zeros is None else weight.zeros[:, stored_columns]
    if group:
        scales = scales.bfloat16().float()
    offsets = scales.neg().clamp(min=0) - scales * zeros

    groups = integers[:, :width].reshape(rows, scales.shape[1], -1)
    groups = groups.where(scales[..., None] >= 0, -1 - groups)
    is_negligible = scales.abs() < _LEAST_SCALE
    integers = groups.masked_fill(is_negligible[..., None], 0).flatten(1)
    scales = scales.abs().masked_fill(is_negligible, 1)
    if group:
        nibbles = pack_integers(integers, 4)
        constant = Constant(
            XNNDatatype.xnn_datatype_qbint4, weight.shape, nibbles, scales.bfloat16(), group=group
        )
    else:
        constant = _per_channel(integers, scales, weight.bits)
    if not offsets.any():
        return IntegerWeight(constant, offsets=None)
    if group and fits_fp16(offsets.abs()):
        return IntegerWeight(constant, fp16_weight(offsets))
    return IntegerWeight(constant, Constant(FLOAT32, offsets.shape, offsets))


def summing_weight(width: int, group_count: int) -> Constant:
    """Returns the weight of a linear layer that sums each group of its input."""
    ones = torch.eye(group_count, dtype=torch.int8).repeat_interleave(width // group_count, dim=1)
    return _per_channel(ones, torch.ones(group_count), bits=4)


def _per_channel(integers: torch.Tensor, scales: torch.Tensor, bits: int) -> Constant:
    if bits == 4 and integers.shape[1] % 2 == 0:
        return Constant(XNNDatatype.xnn_datatype_qcint4, integers.shape, pack_integers(integers, 4), scales)
    return Constant(XNNDatatype.xnn_datatype_qcint8, integers.shape, integers, scales)


def int8_weight(weight: torch.Tensor, scales: torch.Tensor, channel_axis: int) -> Constant:
    """Recovers the integers of a decoded weight, which has one scale for each index of `channel_axis`."""
    scales = scales.where(scales >= _LEAST_SCALE, 1)
    steps = scales.view([-1 if axis == channel_axis else 1 for axis in range(weight.dim())])
    integers = (weight / steps).round().to(torch.int8)
    return Constant(XNNDatatype.xnn_datatype_qcint8, weight.shape, integers, scales, channel_axis)


def bias_for(bias: torch.Tensor, weight: Constant, source: Grid) -> Constant:
    """Returns the bias of a layer in static int8."""
    assert weight.scales is not None
    integers = int32_bias(bias, weight.scales, source)
    return Constant(XNNDatatype.xnn_datatype_qcint32, bias.shape, integers, weight.scales * source.scale)
