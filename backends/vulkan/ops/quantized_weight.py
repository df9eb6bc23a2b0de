"""Quantized weights as rules receive them, and their pieces as the runtime's kernels take them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ptekit.backends.vulkan.ir import Weight
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_using
from ptekit.exir_ext.encodings.packed import bits_of, decode, unpack_integers
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.programs import is_static
from ptekit.exir_ext.graph.sizes import upper_bound

# About how many pieces a tied weight may be cut into, so that its linear layer can use textures.
_MOST_PIECES_FOR_TEXTURES = 64


def encodings_for(layer: Layer) -> tuple[str, ...]:
    """Returns the encodings of this layer's weight that a kernel of the runtime takes."""
    if layer.kind in (LayerKind.LINEAR, LayerKind.EMBEDDING, LayerKind.EXPERTS):
        return "int4", "int8", "fp16"
    is_depthwise = layer.groups > 1 and layer.weight.meta["val"].shape[1] == 1
    has_kernel = (
        layer.kind is LayerKind.CONVOLUTION
        and is_static(layer.call)
        and not is_depthwise
        and layer.weight.meta["val"].dim() < 5
    )
    return ("int8", "fp16") if has_kernel else ("fp16",)


@dataclass(frozen=True)
class QuantizedWeight:
    """A `Packed` whose parts are lazy weights, of which only the shapes may be known."""

    values: Weight
    scales: Weight | None
    zeros: Weight | None
    shape: tuple[int, ...]
    is_transposed: bool
    # Whether it is both an embedding's table and a linear layer's weight.
    is_tied: bool
    # The most elements in the result of any linear layer that uses this weight, if it is tied.
    largest_linear_result: int

    @classmethod
    def of(cls, node: Node, constant: Callable[[Node], Any]) -> "QuantizedWeight":
        """Returns the weight of a `dequantize` node. `constant` gives the `Weight` of each of its parts."""
        *parts, shape, is_transposed, _ = arguments(node).values()
        # Every use of the weight has a `dequantize` of its own.
        uses = first_input(node).users
        # Only a table can be tied. Any other weight may have a thousand uses, as an unrolled layer's does.
        is_table = any(aten_op(user) is aten.embedding.default for use in uses for user in use.users)
        users = ((use, user) for use in uses for user in use.users) if is_table else ()
        layers = [layer for use, user in users if (layer := layer_using(use, user))]
        linear_layers = [layer for layer in layers if layer.kind is LayerKind.LINEAR]
        result_sizes = [upper_bound(layer.call.meta["val"].numel()) or 0 for layer in linear_layers]
        values, scales, zeros = (part and constant(part) for part in parts)
        return cls(
            values=values,
            scales=scales,
            zeros=zeros,
            shape=tuple(shape),
            is_transposed=is_transposed,
            is_tied=bool(linear_layers) and any(layer.kind is LayerKind.EMBEDDING for layer in layers),
            largest_linear_result=max(result_sizes, default=0),
        )

    @property
    def bits(self) -> int:
        return bits_of(self.values.dtype)

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def padded_width(self) -> int:
        return self.values.shape[1] * 2 if self.bits == 4 else self.values.shape[1]

    @property
    def groups(self) -> int:
        """Returns the number of quantization groups in a row."""
        return self.scales.shape[1] if self.scales else 1

    def transposed(self) -> "QuantizedWeight":
        return replace(self, is_transposed=not self.is_transposed)

    def in_shape(self, rows: Callable[..., torch.Tensor], *sources: Weight) -> Weight:
        """Returns the matrix that `rows` computes from the sources, unpadded and in the weight's shape."""

        def shaped(*tensors: torch.Tensor) -> torch.Tensor:
            values = rows(*tensors)[:, : self.width].reshape(self.shape)
            return values.transpose(0, 1) if self.is_transposed else values

        return Weight.derive(shaped, *sources)

    def unscaled(self) -> Weight:
        """Returns the stored fp16 values or integers, in the weight's shape."""
        return self.in_shape(unpack_integers, self.values)

    def dequantized(self) -> Weight:
        """Returns the weight in float32."""

        def as_floats(
            values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None
        ) -> torch.Tensor:
            return decode(values, scales, zeros, self.shape, self.is_transposed, torch.float32)

        return Weight.derive(as_floats, *filter(None, (self.values, self.scales, self.zeros)))

    def pieces(self, target: Target) -> list["Piece"]:
        """Cuts the weight by rows into pieces that fit the target.

        A tied weight is cut alike for both its uses, so that a file holds each piece once.
        """
        rows = self.shape[0]
        most_rows = max(target.buffer_elements * 32 // (self.padded_width * self.bits), 4)
        if self.is_tied and (self.bits != 4 or self.largest_linear_result > target.buffer_elements):
            # Each piece of the linear layer's result should fit a texture, unless that takes too many pieces.
            rows_in_texture = min(4 * target.texture_extents[0], target.weight_texture_extent)
            most_rows = min(most_rows, max(rows_in_texture, rows // _MOST_PIECES_FOR_TEXTURES, 4))
        # The step is a power of two, by which floats divide exactly.
        step = rows if rows <= most_rows else 2 ** (most_rows.bit_length() - 1)
        return [Piece(self, start, min(start + step, rows)) for start in range(0, rows, step)]


@dataclass(frozen=True)
class Piece:
    """A range of a quantized weight's rows, padded with rows of zeros to a multiple of 4."""

    whole: QuantizedWeight
    start: int
    stop: int

    def of(self, weight: Weight) -> Weight:
        """Returns this piece's rows of any weight that has a row for each output, such as the bias."""

        def cut(values: torch.Tensor) -> torch.Tensor:
            rows = values[self.start : self.stop]
            spare = (self.start - self.stop) % 4
            return F.pad(rows, (*[0] * (2 * rows.dim() - 1), spare)) if spare else rows

        return Weight.derive(cut, weight)

    @cached_property
    def values(self) -> Weight:
        return self.of(self.whole.values)

    def by_group(self, per_group: Weight) -> Weight:
        """Returns this piece's scales or zero points, transposed to have a row for each group."""
        return Weight.derive(torch.t, self.of(per_group))
