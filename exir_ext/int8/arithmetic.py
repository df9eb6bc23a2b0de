"""Multiplies integers by real numbers, with integer arithmetic alone."""

import torch

_MULTIPLIER_BITS = 31
_LARGEST_SHIFT = 62


def fixed_point(ratios: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns int32 multipliers and shifts, such that each ratio is about `multiplier / 2**shift`.

    A shift is from 1 to 62, so that `rescaled` of an int32 fits in 64 bits. Ratios must not be negative.
    They keep 31 bits if they are between 2**-32 and 2**30, and larger ones saturate.
    """
    exponents = ratios.double().frexp().exponent
    shifts = (_MULTIPLIER_BITS - exponents).clamp(1, _LARGEST_SHIFT)
    multipliers = (ratios.double() * (1 << shifts.long())).round().clamp(max=2**_MULTIPLIER_BITS - 1)
    return multipliers.int(), shifts.int()


def rescaled(integers: torch.Tensor, multipliers: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    """Returns `integers * multipliers / 2**shifts` in int64, rounded to the nearest and with ties upward."""
    half = 1 << (shifts.long() - 1)
    return (integers.long() * multipliers + half) >> shifts
