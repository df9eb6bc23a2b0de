"""Chooses the function that Inductor traces in place of each call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ptekit.backends.cuda.operators.attention import flash_attention, reason_for_math
from ptekit.backends.cuda.operators.cached_attention import cached_attention
from ptekit.backends.cuda.operators.convolution import CONVOLUTIONS, convolution
from ptekit.backends.cuda.operators.experts import chosen_experts, keep_packed
from ptekit.backends.cuda.operators.top_k import is_short_top_k, top_k
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.tuning.selection import TileSelector
from ptekit.exir_ext.decoder_operators import DEFINITIONS, attend, attend_ring, expert_linear, rotate
from ptekit.exir_ext.encodings.layers import LayerKind, layer_using
from ptekit.exir_ext.encodings.operators import (
    dequantize,
    is_quantized_weight,
    round_to_grid,
    rounded_to_grid,
)
from ptekit.exir_ext.encodings.packed import decode
from ptekit.exir_ext.graph.operators import aten, aten_op

ATTENTION = aten.scaled_dot_product_attention.default


@dataclass(frozen=True)
class Implementations:
    """The implementations of one partition's calls."""

    options: CudaOptions
    selector: TileSelector

    def of(self, node: Node) -> Callable[..., Any]:
        """Returns the function to trace for a call, which takes the call's arguments."""
        op = aten_op(node)
        if op is ATTENTION and not reason_for_math(node, self.options):
            return self._tiled(flash_attention)
        if op is attend:
            return self._tiled(cached_attention)
        if op is attend_ring:
            return self._tiled(partial(cached_attention, is_ring=True))
        if op is expert_linear:
            return lambda *args: chosen_experts(self.options.tf32, *args)
        if is_short_top_k(node):
            return top_k
        if op in CONVOLUTIONS:
            return convolution
        # Strides on the GPU differ from those that were traced, so no call may depend on them.
        if op in (aten.view.default, aten._unsafe_view.default):
            return aten.reshape.default
        if op is aten.as_strided.default:
            return _as_strided
        if op is dequantize:
            return self._dequantizer(node)
        if op is rotate:
            return _rotate
        if op is round_to_grid:
            return rounded_to_grid
        if op is aten._assert_async.msg:
            return _skip_assertion
        return DEFINITIONS.get(op, op)

    def _dequantizer(self, node: Node) -> Callable[..., Any]:
        """Returns the implementation of `dequantize` that suits the weight's user."""
        layer = layer_using(node, *node.users) if is_quantized_weight(node) else None
        if layer and layer.kind is LayerKind.EXPERTS:
            return keep_packed
        if not layer or layer.kind is not LayerKind.LINEAR:
            return decode
        return _decode_right_operand if layer.is_transposed else _decode_for_linear

    def _tiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Binds a tiled implementation's first two arguments. A `partial` lacks the name that FX needs."""

        def tiled(*args: Any, **kwargs: Any) -> Tensor:
            return function(self.selector, self.options.tf32, *args, **kwargs)

        return tiled


def dense(tensor: Tensor) -> Tensor:
    """Returns a contiguous copy, which Inductor drops where it is not needed."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _skip_assertion(*_: Any, **__: Any) -> None:
    """Leaves an assertion to the file's checks. On the GPU, its failure would end the app's CUDA context."""


def _as_strided(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return dense(tensor).as_strided(*args, **kwargs)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Applies the rotary embedding. Whole heads rotate without `cat`, whose branches are slow to compile."""
    if not query.shape[3] == key.shape[3] == cos.shape[1]:
        return DEFINITIONS[rotate](query, key, cos, sin)
    # The first half of the sines is negated.
    signed_sin = sin.unflatten(1, (2, -1)) * torch.arange(-1, 2, 2, device=sin.device)[:, None]
    return tuple(x * cos + (x.unflatten(3, (2, -1)).flip(3) * signed_sin).flatten(3) for x in (query, key))


def _decode_right_operand(*args: Any) -> Tensor:
    """Dequantizes into exactly a matmul's operand. Through a view, Inductor would not fuse the two."""
    return dense(decode(*args))


def _decode_for_linear(*args: Any) -> Tensor:
    """Dequantizes into the transposed weight, which is the operand of the matmul that `linear` becomes."""
    return dense(decode(*args).T).T
