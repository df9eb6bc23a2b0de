"""The one packing in which every quantized weight is stored, whichever tool quantized it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F

from ptekit.exir_ext.chunks import chunks

# The bits per element of each encoding, from the smallest to the largest.
BITS = {"int4": 4, "int8": 8, "fp16": 16, "float32": 32}


def padded_width(width: int, bits: int, group: int | None) -> int:
    """Returns the stored length of a row, which is a multiple of the group and fills whole 32-bit words."""
    return width + -width % math.lcm(32 // bits, group or 1)


@dataclass(frozen=True)
class Packed:
    """A quantized weight, with one row for each index of its first axis.

    Its value is `(integers - zeros) * scales`.
    """

    # The dtype follows `bits`: float16, int8, or uint8 that holds two int4 values plus 8, the first in its
    # low nibble.
    values: torch.Tensor
    # Scales and zero points are float32, with a column for each group of a row. An fp16 weight has neither.
    scales: torch.Tensor | None
    zeros: torch.Tensor | None
    shape: tuple[int, ...]
    # Whether the model's weight is this one with its first two axes swapped.
    is_transposed: bool = False

    @classmethod
    def of_fp16(cls, weight: torch.Tensor, is_transposed: bool = False) -> Self:
        rows = weight.detach().to(torch.float16, memory_format=torch.contiguous_format)
        return cls(
            values=rows.reshape(len(weight), -1),
            scales=None,
            zeros=None,
            shape=tuple(weight.shape),
            is_transposed=is_transposed,
        )

    @classmethod
    def of_integers(
        cls,
        integers: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        is_transposed: bool = False,
    ) -> Self:
        """Packs int8 values of the weight's shape, in 4 bits if they fit. Each row must be whole groups."""
        rows = integers.reshape(len(integers), -1)
        low, high = integers.aminmax()
        bits = 4 if low >= -8 and high <= 7 else 8
        group = rows.shape[1] // scales.shape[1] if scales.shape[1] > 1 else None
        width = padded_width(rows.shape[1], bits, group)

        def padded(per_group: torch.Tensor) -> torch.Tensor:
            group_count = width // (group or width)
            return F.pad(per_group.float(), (0, group_count - scales.shape[1])).contiguous()

        values = rows.new_empty(len(rows), width * bits // 8, dtype=torch.int8 if bits == 8 else torch.uint8)
        for part in chunks(len(rows), width):
            values[part] = pack_integers(F.pad(rows[part], (0, width - rows.shape[1])), bits)
        return cls(
            values=values,
            scales=padded(scales),
            zeros=padded(zeros) if zeros is not None and zeros.any() else None,
            shape=tuple(integers.shape),
            is_transposed=is_transposed,
        )

    @property
    def bits(self) -> int:
        return bits_of(self.values.dtype)

    @property
    def parts(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        return self.values, self.scales, self.zeros

    @property
    def bytes(self) -> int:
        return sum(part.nbytes for part in self.parts if part is not None)

    @property
    def bytes_with_fp16_scales(self) -> int:
        """Returns the size in a layer that computes in fp16, and so stores its scales in fp16."""
        return self.bytes - (0 if self.scales is None else self.scales.nbytes // 2)

    @property
    def encoding(self) -> str:
        """Describes the encoding for a report, as in "int4 in groups of 32"."""
        if self.scales is None:
            return "fp16"
        text = f"int{self.bits}"
        group_count = self.scales.shape[1]
        if group_count > 1:
            width = self.values.shape[1] * 8 // self.bits
            text += f" in groups of {width // group_count}"
        if self.zeros is not None:
            text += ", asymmetric"
        return text

    def rows(self, start: int, stop: int) -> "Packed":
        values = self.values[start:stop]
        scales, zeros = (part if part is None else part[start:stop] for part in (self.scales, self.zeros))
        return Packed(values, scales, zeros, (len(values), *self.shape[1:]))

    def moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """Returns the same weight, with each of its tensors as `move` gives it back."""
        scales, zeros = (part if part is None else move(part) for part in (self.scales, self.zeros))
        return replace(self, values=move(self.values), scales=scales, zeros=zeros)

    def decode(self) -> torch.Tensor:
        return decode(*self.parts, self.shape, self.is_transposed, torch.float32)


def bits_of(dtype: torch.dtype) -> int:
    return {torch.uint8: 4, torch.int8: 8, torch.float16: 16}[dtype]


def pack_integers(integers: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs rows of int8 as `Packed.values` holds them."""
    if bits == 8:
        return integers.contiguous()
    # Each pair is read as one little-endian number, since strided slices would not vectorize.
    pairs = (integers + 8).contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def unpack_integers(values: torch.Tensor) -> torch.Tensor:
    """Reverses `pack_integers`. Each result depends on one element of `values`, so a compiler can fuse it."""
    if values.dtype != torch.uint8:
        return values
    shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=values.device)
    return ((values.unsqueeze(-1) >> shifts) & 15).flatten(-2).to(torch.int8) - 8


def decode(
    values: torch.Tensor,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
    shape: tuple[int, ...] | list[int],
    is_transposed: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Dequantizes the fields of a `Packed` to the weight that they stand for."""
    rows = unpack_integers(values).float()
    if scales is not None:
        groups = rows.unflatten(1, (scales.shape[1], -1))
        if zeros is not None:
            groups = groups - zeros.unsqueeze(-1)
        rows = (groups * scales.unsqueeze(-1)).flatten(1)
    weight = rows[:, : math.prod(shape[1:])].reshape(shape).to(dtype)
    return transposed_if(is_transposed, weight)


def transposed_if(is_transposed: bool, weight: torch.Tensor) -> torch.Tensor:
    """Swaps a weight's first two axes if `is_transposed`."""
    return weight.transpose(0, 1) if is_transposed else weight


def survives_in_fp16(weight: torch.Tensor) -> bool:
    """Says whether the largest magnitude of each output and each input channel is a normal fp16 number.

    What rounding loses is then slight beside that magnitude. The weight as a whole is no guide: a layer's
    channels may differ in scale by any factor, which the layers around it make up for.
    """
    weight = weight.detach()
    if weight.dtype == torch.float16:
        return bool(torch.stack(weight.aminmax()).isfinite().all())
    return all(fits_fp16(channel_peaks(weight, axis)) for axis in (0, 1))


def channel_peaks(weight: torch.Tensor, axis: int) -> torch.Tensor:
    """Returns the largest magnitude at each index of an axis, for a weight with two axes or more."""
    others = [other for other in range(weight.dim()) if other != axis]
    return weight.amax(others).maximum(-weight.amin(others)).float()


def fits_fp16(magnitudes: torch.Tensor) -> bool:
    """Says whether each magnitude is zero, or in the range where fp16 has its full precision."""
    fp16 = torch.finfo(torch.float16)
    is_normal = (magnitudes >= fp16.tiny) & (magnitudes <= fp16.max)
    return bool(((magnitudes == 0) | is_normal).all())
