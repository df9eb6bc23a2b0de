"""Inputs of verify's own, made after the examples. All are seeded, and no two tensors get the same."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ptekit.frontend.execution.comparison import is_ordinary

Maker = Callable[[torch.Tensor, torch.Generator], torch.Tensor]


def candidates(leaves: Sequence[Any], seed: int, *, is_wide: bool) -> list[list[Any]]:
    """The boldest first. The model may reject some: its integers may be indices, and its floats positive."""
    generator = torch.Generator().manual_seed(seed)

    def made(floats: Maker, integers: Maker) -> list[Any]:
        return [
            (floats if leaf.is_floating_point() else integers)(leaf, generator) if _is_real(leaf) else leaf
            for leaf in leaves
        ]

    floats = [_of_both_signs, _within_range] if is_wide else [_within_range]
    return [made(each, integers) for each in floats for integers in (_small, _among_its_own, _unchanged)]


def _is_real(leaf: Any) -> bool:
    return torch.is_tensor(leaf) and leaf.numel() > 0 and not leaf.is_complex()


def _within_range(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    low, high = (float(end) for end in x.where(is_ordinary(x), 0).aminmax())
    if low == high:
        low, high = sorted((low / 2, low * 1.5)) if low else (-1, 1)
    return _filled(x, low + (high - low) * torch.rand(x.shape, generator=generator))


def _of_both_signs(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    scale = float(x.where(is_ordinary(x), 0).double().square().mean().sqrt()) or 1
    return _filled(x, 2 * scale * torch.randn(x.shape, generator=generator))


def _filled(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """With the strides of x, and the huge values that make it a mask."""
    return torch.empty_like(x).copy_(values.where(is_ordinary(x), x))


def _among_its_own(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    low, high = (0, 1) if x.dtype == torch.bool else (int(end) for end in x.aminmax())
    return _integers(x, min(low, 0) if low == high else low, high, generator)


def _small(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """A lone value says nothing of the range. Ones may be a mask, though, which must stay zeros and ones."""
    is_lone = x.dtype != torch.bool and x.min() == x.max() and (x.numel() == 1 or x.max() != 1)
    return _integers(x, 0, max(int(x.max()), 7), generator) if is_lone else _among_its_own(x, generator)


def _integers(x: torch.Tensor, low: int, high: int, generator: torch.Generator) -> torch.Tensor:
    if x.unique().numel() == x.numel() > 1:
        # Distinct indices stay so: which of two writes to one place wins is not defined.
        return torch.empty_like(x).copy_(
            x.flatten()[torch.randperm(x.numel(), generator=generator)].view_as(x)
        )
    return torch.empty_like(x).copy_(torch.randint(low, min(high, 2**62) + 1, x.shape, generator=generator))


def _unchanged(x: torch.Tensor, _: torch.Generator) -> torch.Tensor:
    return x
