"""What Inductor traces in the place of each call."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.cuda.attention import flash_attention, reason_for_math
from ptekit.backends.cuda.cached_attention import cached_attention
from ptekit.backends.cuda.convolution import convolution
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.row_product import bias_of, row_layer, row_product
from ptekit.backends.cuda.tiles import Tiling
from ptekit.exir_ext.decoder_operators import DEFINITIONS, attend, rotate
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_reading
from ptekit.exir_ext.encodings.operators import dequantize, is_small_weight, round_to_grid, rounded_to_grid
from ptekit.exir_ext.encodings.packed import Packed, decode
from ptekit.exir_ext.graph.operators import aten, aten_op

ATTENTION = aten.scaled_dot_product_attention.default
CONVOLUTIONS = (aten.convolution.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)


@dataclass(frozen=True)
class Implementations:
    options: CudaOptions
    tiling: Tiling
    weights: Container[Node]
    has_state: bool

    def of(self, node: Node, args: Any, kwargs: Any) -> tuple[Callable[..., Any], Any, Any]:
        """A function, with its arguments."""
        if layer := self._row_layer(node):
            return (
                self._tiled(_row_product),
                (layer.input, layer.weight, bias_of(layer), layer.is_transposed),
                {},
            )
        return self._function(node), args, kwargs

    def _function(self, node: Node) -> Callable[..., Any]:
        op = aten_op(node)
        if op is ATTENTION and not reason_for_math(node, self.options):
            return self._tiled(flash_attention)
        if op is attend:
            return self._tiled(cached_attention)
        # Strides on the GPU differ from those that were traced, so no call may depend on them.
        if op in (aten.view.default, aten._unsafe_view.default):
            return aten.reshape.default
        if op is aten.as_strided.default:
            return _as_strided
        if op is dequantize:
            layer = layer_reading(node, *node.users) if is_small_weight(node) else None
            if layer and self._row_layer(layer.call):
                return _left_packed
            if layer and layer.kind is LayerKind.LINEAR:
                return _decode_right_operand if layer.is_transposed else _decode_for_linear
            return decode
        if op is rotate:
            return _rotate
        if op is round_to_grid:
            return rounded_to_grid
        return convolution if op in CONVOLUTIONS else DEFINITIONS.get(op, op)

    def _row_layer(self, node: Node) -> Layer | None:
        return row_layer(node, self.weights, has_state=self.has_state)

    def _tiled(self, function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        """A graph's calls need a name, which `partial` has not."""

        def tiled(*args: Any, **kwargs: Any) -> torch.Tensor:
            return function(self.tiling, self.options.tf32, *args, **kwargs)

        return tiled


def _row_product(
    tiling: Tiling, tf32: bool, x: Any, weight: Any, bias: Any, is_transposed: bool
) -> torch.Tensor:
    return row_product(
        tiling, tf32, x, weight.T if is_transposed and torch.is_tensor(weight) else weight, bias
    )


def _rotate(query: Any, key: Any, cos: Any, sin: Any) -> tuple[torch.Tensor, ...]:
    """Where whole heads turn, it needs no `cat`, whose branches are slow to compile."""
    if not query.shape[3] == key.shape[3] == cos.shape[1]:
        return DEFINITIONS[rotate](query, key, cos, sin)
    signed = sin.unflatten(1, (2, -1)) * torch.arange(-1, 2, 2, device=sin.device)[:, None]
    return tuple(x * cos + (x.unflatten(3, (2, -1)).flip(3) * signed).flatten(3) for x in (query, key))


def _left_packed(values: Any, scales: Any, zeros: Any, shape: list[int], *_: Any) -> Packed:
    return Packed(values, scales, zeros, tuple(shape))


def _decode_right_operand(*args: Any) -> torch.Tensor:
    """Inductor fuses the decoding into a product's loads only if it yields just that operand, and no view."""
    return dense(decode(*args))


def _decode_for_linear(*args: Any) -> torch.Tensor:
    return dense(decode(*args).T).T


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Inductor drops the copy where it is not needed."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _as_strided(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return dense(tensor).as_strided(*args, **kwargs)
