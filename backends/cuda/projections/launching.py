"""Launches the GEMV kernel for a projection."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptekit.backends.cuda.operators.weight_format import WeightFormat
from ptekit.backends.cuda.projections.finding import MOST_WEIGHTS, Projection, bias_of, stored_parts
from ptekit.backends.cuda.tuning.selection import TileSelector
from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature
from ptekit.backends.cuda.tuning.tiles import TilingProblem
from ptekit.exir_ext.encodings.operators import is_quantized_weight


class _Weight(NamedTuple):
    # It has a row for each output.
    values: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    bias: Tensor | None


def launch_of(projection: Projection, selector: TileSelector) -> tuple[Callable[..., list[Tensor]], Any]:
    """Returns the function to trace for a projection, and the nodes whose values it takes."""

    def project(*operands: Any) -> list[Tensor]:
        return _gemv(selector, projection, *operands)

    norm = projection.norm
    row = (norm.source, norm.gain, norm.shift) if norm else (projection.layers[0].input, None, None)
    weights = [(*stored_parts(layer), bias_of(layer)) for layer in projection.layers]
    return project, (*row, projection.residual, weights)


def _gemv(
    selector: TileSelector,
    projection: Projection,
    x: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    stored: Sequence[Sequence[Any]],
) -> list[Tensor]:
    """Computes a projection's results in one launch. Its first layer's problem decides the tile."""
    from ptekit.backends.cuda.kernels.gemv import ptekit_row_product

    first_layer = projection.layers[0]
    # A quantized weight is always packed with its outputs first.
    is_packed = is_quantized_weight(first_layer.weight)
    is_transposed = first_layer.is_transposed and not is_packed
    weights = [
        _Weight(values.T if is_transposed else values, scales, zeros, _contiguous(bias))
        for values, scales, zeros, bias in stored
    ]
    first = weights[0]
    k = x.shape[-1]
    counts = [len(weight.values) for weight in weights]
    stored_as = WeightFormat.of(first.values, first.scales, is_packed=is_packed)
    signature = Signature.of(
        ProblemKind.GEMV,
        x.dtype,
        # One row never goes through the tensor cores.
        tf32=False,
        weight=(counts[0], k),
        strides=first.values.stride(),
        bits=stored_as.bits,
        groups=stored_as.groups,
        zeros=first.zeros is not None,
        bias=first.bias is not None,
    )
    problem = TilingProblem(batch=1, m=1, n=counts[0], k=k, itemsize=x.element_size(), key=str(signature))
    problem_id, tile = selector.select(problem)

    leading = [1] * (projection.results[0].meta["val"].dim() - 1)
    outs = [x.new_empty(*leading, count) for count in counts[: len(projection.results)]]
    pointers: list[Tensor | None] = []
    for number in range(MOST_WEIGHTS):
        pointers += weights[number] if number < len(weights) else [None] * len(_Weight._fields)
        pointers.append(outs[number] if number < len(outs) else None)
    norm = projection.norm
    blocks = sum(math.ceil(out.shape[-1] / tile.n) for out in outs)
    torch.library.wrap_triton(ptekit_row_product)[(blocks,)](
        *map(_contiguous, (x, gain, shift, residual)),
        *pointers,
        WEIGHTS=len(weights),
        **{f"N{number}": count for number, count in enumerate([*counts, 0, 0][:MOST_WEIGHTS])},
        K=k,
        **stored_as.constants(),
        EPS=norm.eps if norm else None,
        CENTERS=bool(norm and norm.centers),
        GAIN_OFFSET=norm.gain_offset if norm else 0.0,
        ROUNDS_BEFORE_GAIN=bool(norm and norm.rounds_before_gain),
        ACTIVATION=projection.activation,
        IS_GATED=projection.is_gated,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        STEP=stored_as.inputs_per_scale(tile.k),
        PROBLEM_ID=problem_id,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return outs


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
