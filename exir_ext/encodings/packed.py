"""The one form in which every small weight is stored, whoever quantized it."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F

# From the smallest to the largest.
BITS = {"int4": 4, "int8": 8, "fp16": 16, "float32": 32}


def padded_width(width: int, bits: int, group: int | None) -> int:
    """A row of integers is whole groups, and whole 32-bit words."""
    return width + -width % math.lcm(32 // bits, group or 1)


@dataclass(frozen=True)
class Packed:
    """A row for each place along the first axis. It stands for `(integers - zeros) * scales`."""

    # By `bits`: float16, int8, or uint8 that holds two integers plus 8, the first in its low half.
    values: torch.Tensor
    # Float32, a column for each group of neighbours in a row. Float16 values have neither.
    scales: torch.Tensor | None
    zeros: torch.Tensor | None
    shape: tuple[int, ...]
    # If so, the weight is this with its first two axes swapped.
    is_transposed: bool = False

    @classmethod
    def of_halves(cls, weight: torch.Tensor, is_transposed: bool = False) -> Self:
        rows = weight.detach().to(torch.float16, memory_format=torch.contiguous_format)
        return cls(rows.reshape(len(weight), -1), None, None, tuple(weight.shape), is_transposed)

    @classmethod
    def of_integers(
        cls,
        integers: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        is_transposed: bool = False,
    ) -> Self:
        """For int8 in the weight's shape, whose rows are whole groups. It takes the fewest bits that do."""
        rows, (low, high) = integers.reshape(len(integers), -1), integers.aminmax()
        bits = 4 if low >= -8 and high <= 7 else 8
        group = rows.shape[1] // scales.shape[1] if scales.shape[1] > 1 else None
        width = padded_width(rows.shape[1], bits, group)

        def widened(per_group: torch.Tensor) -> torch.Tensor:
            return F.pad(per_group.float(), (0, width // (group or width) - scales.shape[1])).contiguous()

        return cls(
            stored(F.pad(rows, (0, width - rows.shape[1])), bits),
            widened(scales),
            widened(zeros) if zeros is not None and zeros.any() else None,
            tuple(integers.shape),
            is_transposed,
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
    def encoding(self) -> str:
        """As a report gives it."""
        if self.scales is None:
            return "fp16"
        groups = self.scales.shape[1]
        grouping = f" in groups of {self.values.shape[1] * 8 // self.bits // groups}" if groups > 1 else ""
        return f"int{self.bits}{grouping}{', asymmetric' * (self.zeros is not None)}"

    def rows(self, start: int, stop: int) -> "Packed":
        values = self.values[start:stop]
        scales, zeros = (part if part is None else part[start:stop] for part in (self.scales, self.zeros))
        return Packed(values, scales, zeros, (len(values), *self.shape[1:]))

    def decode(self) -> torch.Tensor:
        return decode(*self.parts, self.shape, self.is_transposed, torch.float32)


def bits_of(dtype: torch.dtype) -> int:
    return {torch.uint8: 4, torch.int8: 8, torch.float16: 16}[dtype]


def stored(integers: torch.Tensor, bits: int) -> torch.Tensor:
    """Rows of int8 as `Packed.values`."""
    if bits == 8:
        return integers.contiguous()
    nibbles = (integers + 8).view(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous()


def integers_in(values: torch.Tensor) -> torch.Tensor:
    """The reverse of `stored`. Each element follows from one of `values`, so a compiler can fuse it."""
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
    rows = integers_in(values).float()
    if scales is not None:
        groups = rows.unflatten(1, (scales.shape[1], -1))
        rows = ((groups if zeros is None else groups - zeros.unsqueeze(-1)) * scales.unsqueeze(-1)).flatten(1)
    weight = rows[:, : math.prod(shape[1:])].reshape(shape).to(dtype)
    return weight.transpose(0, 1) if is_transposed else weight


def survives_in_half(weight: torch.Tensor) -> bool:
    """Whether float16 holds the largest magnitude of each output and of each input, with all its digits.

    What is lost is then slight beside that. The weight as a whole is no guide: a layer's channels may
    differ in scale by any factor, which the layers around it make up for.
    """
    weight = weight.detach()
    if weight.dtype == torch.float16:
        return bool(torch.stack(weight.aminmax()).isfinite().all())
    return all(fits_half(channel_peaks(weight, axis)) for axis in (0, 1))


def channel_peaks(weight: torch.Tensor, axis: int) -> torch.Tensor:
    """The largest magnitude at each place along an axis, of a weight that has two axes or more."""
    others = [other for other in range(weight.dim()) if other != axis]
    return weight.amax(others).maximum(-weight.amin(others)).float()


def fits_half(magnitudes: torch.Tensor) -> bool:
    """Whether each is zero, or in the range where float16 has all its digits."""
    half = torch.finfo(torch.float16)
    return bool(((magnitudes == 0) | ((magnitudes >= half.tiny) & (magnitudes <= half.max))).all())
