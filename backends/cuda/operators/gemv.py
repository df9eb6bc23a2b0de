"""Implements a linear layer on one row with the GEMV kernel."""

import math
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ptekit.backends.cuda.tuning.selection import TileSelector
from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature
from ptekit.backends.cuda.tuning.tiles import Tile, TilingProblem
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of
from ptekit.exir_ext.encodings.operators import is_quantized_weight
from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.graph.operators import arguments

# The tile of the kernel's branch for several rows, by an element's size in bytes. It is small, because the
# branch for one row pays for its registers too.
_MULTI_ROW_TILES = {2: Tile(32, 32, 32), 4: Tile(32, 32, 16)}
# This tile compiles that branch out.
_NO_MULTI_ROW_TILE = Tile(0, 0, 0)


def gemv_layer(call: Node, weights: Container[Node], *, has_state: bool) -> Layer | None:
    """Returns the call's linear layer if the GEMV kernel should compute it.

    The layer must have one row. In a model with state it may have a dynamic number of rows instead, since
    such a model mostly gets one token.
    """
    layer = layer_of(call)
    if not layer or layer.kind is not LayerKind.LINEAR:
        return None
    *leading, width = layer.input.meta["val"].shape
    rows = math.prod(leading)
    has_one_row = rows == 1 if isinstance(rows, int) else has_state
    if has_one_row and isinstance(width, int) and _is_plain(layer) and _has_stored_weight(layer, weights):
        return layer
    return None


def bias_of(layer: Layer) -> Node | None:
    # `addmm` calls its bias `self`.
    return arguments(layer.call).get("self" if layer.input_name == "mat1" else "bias")


def _is_plain(layer: Layer) -> bool:
    """Says whether a layer is unscaled, and has no bias or one with an element for each output."""
    args = arguments(layer.call)
    if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
        return False
    bias = bias_of(layer)
    # Comparing the sizes as text adds no guard.
    outputs = str(layer.call.meta["val"].shape[-1])
    return bias is None or [str(size) for size in bias.meta["val"].shape] == [outputs]


def _has_stored_weight(layer: Layer, weights: Container[Node]) -> bool:
    """Says whether the kernel can read the layer's weight just as it is stored."""
    if is_quantized_weight(layer.weight):
        return arguments(layer.weight)["is_transposed"] == layer.is_transposed
    return layer.weight in weights


def gemv(
    selector: TileSelector,
    tf32: bool,
    x: Tensor,
    weight: Tensor | Packed,
    bias: Tensor | None,
    is_transposed: bool,
) -> Tensor:
    """Computes a linear layer in one launch. `is_transposed` says that the weight has its outputs second."""
    from ptekit.backends.cuda.kernels.gemv import ptekit_row_product

    if isinstance(weight, Packed):
        # A quantized weight is always packed with its outputs first.
        values, scales, zeros = weight.parts
        bits = weight.bits
        n, k = weight.shape
    else:
        values = weight.T if is_transposed else weight
        scales = zeros = None
        bits = 0
        n, k = values.shape
    rows = math.prod(x.shape[:-1])
    groups = 0 if scales is None else scales.shape[1]
    group_size = values.shape[1] * 8 // bits // groups if groups else 0
    signature = Signature.of(
        ProblemKind.GEMV,
        x.dtype,
        # One row never goes through the tensor cores.
        tf32=False,
        weight=(n, k),
        strides=values.stride(),
        bits=bits,
        groups=groups,
        zeros=zeros is not None,
        bias=bias is not None,
    )
    problem = TilingProblem(batch=1, m=1, n=n, k=k, itemsize=x.element_size(), key=str(signature))
    problem_id, tile = selector.select(problem)

    blocks: Any = math.ceil(n / tile.n)
    if isinstance(rows, int):
        multi_row_tile = _NO_MULTI_ROW_TILE
    else:
        multi_row_tile = _MULTI_ROW_TILES[x.element_size()]
        row_blocks = (rows + multi_row_tile.m - 1) // multi_row_tile.m
        blocks = torch.sym_max(blocks, row_blocks * math.ceil(n / multi_row_tile.n))

    def inputs_per_scale(tile: Tile) -> int:
        return math.gcd(tile.k, group_size) if groups > 1 else tile.k

    out = x.new_empty(*x.shape[:-1], n)
    torch.library.wrap_triton(ptekit_row_product)[(blocks,)](
        x.contiguous(),
        values,
        scales,
        zeros,
        None if bias is None else bias.contiguous(),
        out,
        rows,
        *values.stride(),
        N=n,
        K=k,
        BITS=bits,
        GROUP=group_size,
        GROUPS=groups,
        ROW_N=tile.n,
        ROW_K=tile.k,
        ROW_STEP=inputs_per_scale(tile),
        BLOCK_M=multi_row_tile.m,
        BLOCK_N=multi_row_tile.n,
        BLOCK_K=multi_row_tile.k,
        BLOCK_STEP=inputs_per_scale(multi_row_tile),
        PRECISION="tf32" if tf32 else "ieee",
        PROBLEM_ID=problem_id,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
