"""Small weights as rules get them, and their parts as the runtime's kernels want them."""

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
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_reading
from ptekit.exir_ext.encodings.packed import bits_of, decode, integers_in
from ptekit.exir_ext.graph.operators import arguments, first_input
from ptekit.exir_ext.graph.programs import is_static
from ptekit.exir_ext.graph.sizes import upper_bound


def encodings_for(layer: Layer) -> tuple[str, ...]:
    """Those that a kernel of the runtime takes."""
    if layer.kind in (LayerKind.LINEAR, LayerKind.TABLE):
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
class Encoded:
    """A `Packed`, whose parts may have only their shapes."""

    values: Weight
    scales: Weight | None
    zeros: Weight | None
    shape: tuple[int, ...]
    is_transposed: bool
    # Whether it is both an embedding's table and a linear layer's weight.
    is_tied: bool
    # The most elements that a linear layer on it gives.
    largest_product: int

    @classmethod
    def of(cls, node: Node, constant: Callable[[Node], Any]) -> "Encoded":
        """`node` is a `dequantize`."""
        *parts, shape, is_transposed, _ = arguments(node).values()
        readers = (layer_reading(use, reader) for use in first_input(node).users for reader in use.users)
        layers = list(filter(None, readers))
        is_tied = {LayerKind.TABLE, LayerKind.LINEAR} <= {layer.kind for layer in layers}
        products = (layer.call.meta["val"].numel() for layer in layers if layer.kind is LayerKind.LINEAR)
        largest = max((upper_bound(count) or 0 for count in products), default=0)
        values, scales, zeros = (part and constant(part) for part in parts)
        return cls(values, scales, zeros, tuple(shape), is_transposed, is_tied, largest)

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
        """In a row."""
        return self.scales.shape[1] if self.scales else 1

    def transposed(self) -> "Encoded":
        return replace(self, is_transposed=not self.is_transposed)

    def in_shape(self, rows: Callable[..., torch.Tensor], *sources: Weight) -> Weight:
        """What `rows` makes of the sources, without padding and with the weight's axes."""

        def shaped(*tensors: torch.Tensor) -> torch.Tensor:
            return rows(*tensors)[:, : self.width].reshape(self.shape).transpose(0, int(self.is_transposed))

        return Weight.derive(shaped, *sources)

    def unscaled(self) -> Weight:
        """The halves, or the integers."""
        return self.in_shape(integers_in, self.values)

    def widened(self) -> Weight:
        def as_floats(
            values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None
        ) -> torch.Tensor:
            return decode(values, scales, zeros, self.shape, self.is_transposed, torch.float32)

        return Weight.derive(as_floats, *filter(None, (self.values, self.scales, self.zeros)))

    def pieces(self, target: Target) -> list["Piece"]:
        """A tied weight is cut alike for both its uses, so that a file holds each piece once."""
        rows = self.shape[0]
        most = max(target.buffer_elements * 32 // (self.padded_width * self.bits), 4)
        if self.is_tied and (self.bits != 4 or self.largest_product > target.buffer_elements):
            # Then the linear layer's result fits a texture. That is not worth countless pieces.
            most = min(
                most, max(min(4 * target.texture_extents[0], target.weight_texture_extent), rows // 64, 4)
            )
        # A power of two, which floats divide by exactly.
        step = rows if rows <= most else 1 << most.bit_length() - 1
        return [Piece(self, start, min(start + step, rows)) for start in range(0, rows, step)]


@dataclass(frozen=True)
class Piece:
    """Some rows of a small weight, with more of zeros to make them a multiple of 4."""

    whole: Encoded
    start: int
    stop: int

    def of(self, weight: Weight) -> Weight:
        """The same rows of anything that has one for each output."""

        def cut(values: torch.Tensor) -> torch.Tensor:
            rows, spare = values[self.start : self.stop], (self.start - self.stop) % 4
            return F.pad(rows, (*[0] * (2 * rows.dim() - 1), spare)) if spare else rows

        return Weight.derive(cut, weight)

    @cached_property
    def values(self) -> Weight:
        return self.of(self.whole.values)

    def by_group(self, per_group: Weight) -> Weight:
        """Scales or zero points, with a row for each group."""
        return Weight.derive(torch.t, self.of(per_group))
