"""Puts the kernel for one row in the place of a linear layer."""

import math
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.cuda.signatures import Kind, Signature
from ptekit.backends.cuda.tiles import Problem, Tile, Tiling
from ptekit.exir_ext.encodings import layers
from ptekit.exir_ext.encodings.operators import is_small_weight
from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.graph.operators import arguments

# For more rows than one, by the size of an element. Small, since its registers count against the one row too.
_MANY_ROWS = {2: Tile(32, 32, 32), 4: Tile(32, 32, 16)}
_NO_MORE_ROWS = Tile(0, 0, 0)


def row_layer(call: Node, weights: Container[Node], *, has_state: bool) -> layers.Layer | None:
    """A layer on one row, or on a dynamic number in a model with state, which mostly gets one token."""
    layer = layers.layer_of(call)
    if not layer or layer.kind is not layers.LayerKind.LINEAR:
        return None
    args, (*leading, width) = arguments(call), layer.input.meta["val"].shape
    rows, bias = math.prod(leading), bias_of(layer)
    is_plain = args.get("alpha", 1) == args.get("beta", 1) == 1 and (
        bias is None or list(map(str, bias.meta["val"].shape)) == [str(call.meta["val"].shape[-1])]
    )
    if is_small_weight(layer.weight):
        is_stored = arguments(layer.weight)["is_transposed"] == layer.is_transposed
    else:
        is_stored = layer.weight in weights
    suits = rows == 1 if isinstance(rows, int) else has_state
    return layer if suits and is_plain and is_stored and isinstance(width, int) else None


def bias_of(layer: layers.Layer) -> Node | None:
    return arguments(layer.call).get("self" if layer.input_name == "mat1" else "bias")


def row_product(
    tiling: Tiling, tf32: bool, x: torch.Tensor, weight: torch.Tensor | Packed, bias: torch.Tensor | None
) -> torch.Tensor:
    """Traces as one launch. The weight has its outputs first."""
    from ptekit.backends.cuda.kernels.row_product import ptekit_row_product

    (n, k), rows = weight.shape, math.prod(x.shape[:-1])
    values, scales, zeros = weight.parts if isinstance(weight, Packed) else (weight, None, None)
    bits = weight.bits if isinstance(weight, Packed) else 0
    groups = 0 if scales is None else scales.shape[1]
    group = values.shape[1] * 8 // bits // groups if groups else 0
    signature = Signature.of(
        Kind.ROW_PRODUCT,
        x.dtype,
        # One row never goes through the tensor cores.
        False,
        weight=weight.shape,
        strides=values.stride(),
        bits=bits,
        groups=groups,
        zeros=zeros is not None,
        bias=bias is not None,
    )
    number, tile = tiling.choose(Problem(1, 1, n, k, x.element_size(), key=str(signature)))
    many = _NO_MORE_ROWS if isinstance(rows, int) else _MANY_ROWS[x.element_size()]
    blocks: Any = math.ceil(n / tile.n)
    if many.m:
        blocks = torch.sym_max(blocks, (rows + many.m - 1) // many.m * math.ceil(n / many.n))
    out = x.new_empty(*x.shape[:-1], n)
    torch.library.wrap_triton(ptekit_row_product)[(blocks,)](
        *(x.contiguous(), values, scales, zeros, bias if bias is None else bias.contiguous(), out),
        *(rows, *values.stride()),
        N=n,
        K=k,
        BITS=bits,
        GROUP=group,
        GROUPS=groups,
        ROW_N=tile.n,
        ROW_K=tile.k,
        ROW_STEP=math.gcd(tile.k, group if groups > 1 else 0),
        BLOCK_M=many.m,
        BLOCK_N=many.n,
        BLOCK_K=many.k,
        BLOCK_STEP=math.gcd(many.k, group if groups > 1 else 0),
        PRECISION="tf32" if tf32 else "ieee",
        PROBLEM_ID=number,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
