"""Reads the grids of GGUF's blocks. The library dequantizes a block, but does not give its scales."""

from collections.abc import Callable
from typing import Any

import torch

from ptekit.exir_ext.chunks import chunks
from ptekit.frontend.sources.models.published.tensors import Grid, QuantizedTensor

# The scales of each block's groups, and the values of their lowest integers. Symmetric types have no such.
Scales = tuple[torch.Tensor, torch.Tensor | None]


def _half(blocks: torch.Tensor, start: int) -> torch.Tensor:
    """Returns the float16 at this byte of each block, as a column."""
    return blocks[:, start : start + 2].contiguous().view(torch.float16).float()


def _one_scale(blocks: torch.Tensor) -> Scales:
    return _half(blocks, 0), None


def _scale_and_minimum(blocks: torch.Tensor) -> Scales:
    return _half(blocks, 0), _half(blocks, 2)


def _q2_k(blocks: torch.Tensor) -> Scales:
    return _half(blocks, 80) * (blocks[:, :16] & 15), -_half(blocks, 82) * (blocks[:, :16] >> 4)


def _q3_k(blocks: torch.Tensor) -> Scales:
    low = torch.cat([blocks[:, 96:104] & 15, blocks[:, 96:104] >> 4], 1)
    high = torch.cat([blocks[:, 104:108] >> shift & 3 for shift in (0, 2, 4, 6)], 1)
    return _half(blocks, 108) * ((low | high << 4).float() - 32), None


def _q4_k(blocks: torch.Tensor) -> Scales:
    from gguf.quants import Q4_K

    scales, minima = map(torch.from_numpy, Q4_K.get_scale_min(blocks[:, 4:16].numpy()))
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minima


def _q6_k(blocks: torch.Tensor) -> Scales:
    return _half(blocks, 208) * blocks[:, 192:208].view(torch.int8), None


# The bits of each type's integers, and the reader of its scales. Most other types are codebooks.
_GRIDS: dict[str, tuple[int, Callable[[torch.Tensor], Scales]]] = {
    "Q4_0": (4, _one_scale),
    "Q4_1": (4, _scale_and_minimum),
    "Q5_0": (5, _one_scale),
    "Q5_1": (5, _scale_and_minimum),
    "Q8_0": (8, _one_scale),
    "Q2_K": (2, _q2_k),
    "Q3_K": (3, _q3_k),
    "Q4_K": (4, _q4_k),
    "Q5_K": (5, _q4_k),
    "Q6_K": (6, _q6_k),
}


def dequantized(data: Any, kind: Any) -> torch.Tensor:
    """Returns the float32 values of an array of a GGMLQuantizationType. The library would hold them twice."""
    import gguf

    rows = data.reshape(-1, data.shape[-1])
    width = gguf.dequantize(rows[:1], kind).shape[1]
    floats = torch.empty(len(rows), width, dtype=torch.float32)
    for part in chunks(len(rows), width):
        floats.numpy()[part] = gguf.dequantize(rows[part], kind)
    return floats.view(*data.shape[:-1], width)


def quantized_tensor(data: Any, kind: Any) -> QuantizedTensor:
    """Reads an array of bytes that holds blocks of a GGMLQuantizationType."""
    import gguf

    floats = dequantized(data, kind)
    if kind.name not in _GRIDS or floats.dim() != 2:
        return QuantizedTensor(kind.name, floats)
    bits, read_scales = _GRIDS[kind.name]
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    scales, minima = read_scales(torch.from_numpy(data).view(-1, block_bytes))
    zeros = torch.zeros_like(scales)
    if minima is not None:
        # A group with no scale holds only its minimum, which is then one step from zero.
        scales = scales.where(scales != 0, minima)
        zeros = (-minima / scales).nan_to_num(0) - 2 ** (bits - 1)
    rows = len(floats)
    grid = Grid(bits, floats.numel() // scales.numel(), scales.reshape(rows, -1), zeros.reshape(rows, -1))
    return QuantizedTensor(kind.name, floats, grid)
