"""Turns a quantized convolution or linear layer into the integers that an accelerator multiplies and adds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.grid import Grid
from ptekit.exir_ext.encodings.layers import LayerKind, layer_of
from ptekit.exir_ext.encodings.operators import is_quantized_weight, packed_in
from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.graph.operators import arguments
from ptekit.exir_ext.verdict import Refusal, require

# A bias in int32 stays below this, which leaves the accumulator room for the products.
_LARGEST_BIAS = 2**30
# The least ratio of a layer's input scale times its weight's to its result's, for a 32-bit multiplier.
_LEAST_REQUANTIZATION = 2**-31
_NOT_PER_CHANNEL = "its weight is not symmetric integers with one scale for each output"


class Int8Weights(NamedTuple):
    """A layer's constants. An output is `(sum(weight * (x - source.zero)) + bias) * ratio + result.zero`."""

    # It is int8, with the output channels on the first axis.
    weight: torch.Tensor
    # It is int32, and at most about 2**30 in magnitude.
    bias: torch.Tensor
    # It is float64, with a positive number for each output channel.
    ratios: torch.Tensor


@dataclass(frozen=True)
class Int8Layer:
    """A convolution or a linear layer with a quantized weight, and with no bias or a constant one."""

    _weight: Packed
    _bias: torch.Tensor | None

    @classmethod
    def of(cls, call: Node, constants: Mapping[Node, torch.Tensor]) -> Self:
        """Recognizes such a layer, or raises a Refusal. It reads no element, so a verdict may call it."""
        layer = layer_of(call)
        if layer is None or layer.kind in (LayerKind.EMBEDDING, LayerKind.EXPERTS):
            raise Refusal("it is no convolution or linear layer with a weight of a fixed shape")
        weight = packed_in(layer.weight, constants) if is_quantized_weight(layer.weight) else None
        if weight is None or weight.scales is None:
            raise Refusal("its weight is not quantized to integers")
        has_row_per_output = weight.is_transposed == layer.is_transposed
        require(has_row_per_output and not (layer.is_transposed and layer.groups > 1), _NOT_PER_CHANNEL)
        require(weight.zeros is None and weight.scales.shape[1] == 1, _NOT_PER_CHANNEL)

        args = arguments(call)
        require(args.get("alpha", 1) == args.get("beta", 1) == 1, "it scales by alpha or beta")
        bias = args.get("self" if layer.input_name == "mat1" else "bias")
        if bias is None:
            return cls(weight, None)
        is_row = bias in constants and constants[bias].shape == weight.shape[:1]
        require(is_row, "its bias is not a constant with one element for each output")
        return cls(weight, constants[bias].detach())

    def weights(self, source: Grid, result: Grid) -> Int8Weights:
        """Computes the layer's constants, for these grids of its input and its result."""
        assert self._weight.scales is not None
        bias = torch.zeros(self._weight.shape[0]) if self._bias is None else self._bias
        scales = accumulator_scales(self._weight.scales[:, 0].abs(), bias, source, result)
        rows = replace(self._weight, is_transposed=False).decode().flatten(1)
        integers = (rows / scales[:, None]).round().clamp(-128, 127).to(torch.int8)
        return Int8Weights(
            weight=integers.view(self._weight.shape),
            bias=int32_bias(bias, scales, source),
            ratios=scales.double() * source.scale / result.scale,
        )


def accumulator_scales(
    scales: torch.Tensor, bias: torch.Tensor | None, source: Grid, result: Grid
) -> torch.Tensor:
    """Raises the scales of a weight that are too small for an int32 accumulator, as a dead channel's are.

    The weights of such a channel are negligible beside its bias, or beside one step of its result.
    """
    scales = scales.clamp(min=_LEAST_REQUANTIZATION * result.scale / source.scale)
    return scales if bias is None else scales.maximum(bias.abs() / (source.scale * _LARGEST_BIAS))


def int32_bias(bias: torch.Tensor, scales: torch.Tensor, source: Grid) -> torch.Tensor:
    """Rounds a bias to the steps of the sums of products, which are the input's scale times the weight's."""
    return (bias.double() / (scales * source.scale)).round().to(torch.int32)
