"""Implements `ptekit::expert_linear` with a kernel that reads only the chosen experts."""

import math
from typing import Any

import torch
from torch import Tensor

from ptekit.backends.cuda.operators.weight_format import WeightFormat
from ptekit.backends.cuda.tuning.tiles import Tile, padded
from ptekit.exir_ext.encodings.packed import Packed

_ONE_TOKEN_TILE = Tile(1, 8, 512)
# An expert gets only a few of a call's tokens, so a tile has the fewest rows that `tl.dot` takes.
_TILE = Tile(16, 32, 32)
# The kernel looks for an expert's tokens among this many choices at a time.
_SCANNED_CHOICES = 128


def keep_packed(
    values: Tensor, scales: Tensor | None, zeros: Tensor | None, shape: list[int], *_: Any
) -> Packed:
    """Implements the experts' `dequantize`, which leaves the weight for the kernel to unpack."""
    return Packed(values, scales, zeros, tuple(shape))


def chosen_experts(
    tf32: bool, x: Tensor, weight: Tensor | Packed, chosen: Tensor, count: int, is_summed: bool
) -> Tensor:
    from ptekit.backends.cuda.kernels.experts import ptekit_expert_product

    values, scales, zeros = weight.parts if isinstance(weight, Packed) else (weight, None, None)
    stored_as = WeightFormat.of(values, scales, is_packed=isinstance(weight, Packed))
    n = weight.shape[0] // count
    k = weight.shape[1]
    tokens, choices = chosen.shape
    row_k = min(_ONE_TOKEN_TILE.k, padded(k))
    blocks: Any = max(choices * math.ceil(n / _ONE_TOKEN_TILE.n), count * math.ceil(n / _TILE.n))
    out = x.new_empty(tokens, choices, n)
    torch.library.wrap_triton(ptekit_expert_product)[(blocks,)](
        x.contiguous(),
        values,
        scales,
        zeros,
        chosen.contiguous(),
        out,
        tokens * choices,
        EXPERTS=count,
        CHOICES=choices,
        SHARING=choices if x.dim() == 2 else 1,
        N=n,
        K=k,
        **stored_as.constants(),
        ROW_N=_ONE_TOKEN_TILE.n,
        ROW_K=row_k,
        ROW_STEP=stored_as.inputs_per_scale(row_k),
        BLOCK_M=_TILE.m,
        BLOCK_N=_TILE.n,
        BLOCK_K=_TILE.k,
        BLOCK_STEP=stored_as.inputs_per_scale(_TILE.k),
        SCAN=_SCANNED_CHOICES,
        PRECISION="tf32" if tf32 else "ieee",
        num_warps=_TILE.warps,
        num_stages=1,
    )
    return out.sum(1) if is_summed else out
