"""XNNPACK's kernels for quantized layers: what each requires, and the mark that assigns one to a call."""

import json
import math
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Self

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.grid import Grid
from ptekit.exir_ext.encodings.int8_costs import Int8Call, Int8Costs
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of
from ptekit.exir_ext.encodings.packed import BITS, Packed
from ptekit.exir_ext.graph.provenance import mark, marked
from ptekit.exir_ext.graph.sizes import upper_bound

# The size of each group of int4 weights that share a scale must be a multiple of this.
_GROUP_MULTIPLE = 32
# With more input rows than this, the exact and the grouped int4 kernels are no faster than float32 on AVX2.
_FEW_ROWS = 4
_ASSIGNMENT = "ptekit_xnnpack_kernel"


class Kernel(StrEnum):
    """A family of XNNPACK's kernels, by what it does with a call's weight and input."""

    # The weight is widened once, as the program loads. This is exact.
    FP16_WEIGHT = "fp16 weight"
    # A linear layer multiplies floats by integers that have one scale for each output. This is exact.
    INTEGER_WEIGHT = "integer weight"
    # Each row or image of the input is rounded to int8 on each call, by its own range.
    DYNAMIC_INT8 = "dynamic int8"
    # The inputs and the result are int8 on fixed grids, and the bias is rounded to int32.
    STATIC_INT8 = "static int8"


@dataclass(frozen=True)
class Assignment:
    """The kernel for one call, with whatever that needs from outside the call's partition."""

    kernel: Kernel
    # For static int8, the grids of the call's inputs, and then that of its result.
    grids: tuple[Grid, ...] = ()
    # For a convolution in integers, the scale of each output channel. ExecuTorch's passes rearrange only a
    # float weight, so the integers are recovered from that afterwards.
    scales: tuple[float, ...] = ()

    def attach_to(self, node: Node) -> None:
        mark(node, _ASSIGNMENT, json.dumps(asdict(self)))

    @classmethod
    def of(cls, node: Node) -> Self | None:
        if not (text := marked(node, _ASSIGNMENT)):
            return None
        fields = json.loads(text)
        grids = tuple(Grid(*grid) for grid in fields["grids"])
        return cls(Kernel(fields["kernel"]), grids, tuple(fields["scales"]))


def encodings_for(layer: Layer) -> list[str]:
    """Returns the encodings in which a layer on float activations is no slower than in float32."""
    if layer.kind is LayerKind.EMBEDDING:
        return list(BITS)
    if layer.is_convolution or layer.input.meta["val"].dtype != torch.float32:
        return ["fp16"]
    width = layer.input.meta["val"].shape[-1]
    return ["int8", "fp16"] if width % _GROUP_MULTIPLE or _always_has_many_rows(layer) else list(BITS)


def int8_saving(call: Int8Call) -> int | None:
    """Returns what a call saves on static int8 activations, or None if it is to stay on floats."""
    if layer := layer_of(call.node):
        # A linear layer is as fast with a grid for each row, and then loses far less to outliers.
        if not layer.is_convolution or layer.weight.meta["val"].dim() > 4:
            return None
        if layer.is_transposed and layer.groups > 1:
            return None
    return Int8Costs().saving(call)


def linear_kernel(layer: Layer, weight: Packed) -> Kernel | None:
    """Returns the kernel for a linear layer on float activations, or None if its weight fits none."""
    if weight.scales is None:
        return Kernel.FP16_WEIGHT
    if group := group_size(weight):
        return Kernel.DYNAMIC_INT8 if weight.bits == 4 and group % _GROUP_MULTIPLE == 0 else None
    is_as_fast = _most_rows(layer) <= (1 if weight.bits == 8 else _FEW_ROWS)
    return Kernel.INTEGER_WEIGHT if is_as_fast else Kernel.DYNAMIC_INT8


def rounds_input(layer: Layer, weight: Packed) -> bool:
    """Says whether a layer on float activations will round them to int8 on each call."""
    return layer.kind is LayerKind.LINEAR and linear_kernel(layer, weight) is Kernel.DYNAMIC_INT8


def needs_int8_weight(layer: Layer, weight: Packed) -> bool:
    """Says whether a linear layer's weight is in groups that no kernel takes, or takes as fast as floats."""
    return bool(group_size(weight)) and (not linear_kernel(layer, weight) or _always_has_many_rows(layer))


def may_be_slow(layer: Layer, weight: Packed) -> bool:
    """Says whether a linear layer may get more rows than the kernel for groups is fast for."""
    return bool(group_size(weight)) and _most_rows(layer) > _FEW_ROWS


def _most_rows(layer: Layer) -> float:
    return math.prod(upper_bound(size) or math.inf for size in layer.input.meta["val"].shape[:-1])


def _always_has_many_rows(layer: Layer) -> bool:
    return (
        all(isinstance(size, int) for size in layer.input.meta["val"].shape) and _most_rows(layer) > _FEW_ROWS
    )


def group_size(weight: Packed) -> int | None:
    """Returns the size of the groups that divide a row without padding, or None if it has one scale."""
    if weight.scales is None or weight.scales.shape[1] == 1:
        return None
    padded_width = weight.values.shape[1] * 8 // weight.bits
    return math.gcd(padded_width // weight.scales.shape[1], math.prod(weight.shape[1:]))


def channel_scales(weight: Packed) -> torch.Tensor | None:
    """Returns a weight's scales, if it is symmetric and has one for each row, none of which is negative."""
    if weight.scales is None or weight.zeros is not None or group_size(weight) or (weight.scales < 0).any():
        return None
    return weight.scales[:, 0]
