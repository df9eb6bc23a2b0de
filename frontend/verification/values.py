"""Makes random inputs that resemble the example. All are seeded, and no two tensors get the same values."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch

from ptekit.frontend.execution.comparison import is_ordinary

# Makes a random tensor with the shape, dtype and strides of an example.
_Sampler = Callable[[torch.Tensor, torch.Generator], torch.Tensor]
# An example with one repeated integer is replaced by integers from 0 to at least this.
_SMALL_INTEGER_MAX = 7
# `torch.randint` takes one more than the highest value, which must not overflow an int64.
_MAX_RANDOM_INTEGER = 2**62


def random_candidates(leaves: Sequence[Any], seed: int, *, is_wide: bool) -> list[list[Any]]:
    """Returns alternative values for the leaves of one call, those furthest from the example first.

    The model may reject some: its integers may be indices, and its floats may have to be positive. With
    `is_wide`, the first candidates have floats of both signs, beyond the example's range.
    """
    generator = torch.Generator().manual_seed(seed)

    def sample(leaf: Any, float_sampler: _Sampler, integer_sampler: _Sampler) -> Any:
        if not torch.is_tensor(leaf) or leaf.numel() == 0 or leaf.is_complex():
            return leaf
        sampler = float_sampler if leaf.is_floating_point() else integer_sampler
        return sampler(leaf, generator)

    float_samplers = [_floats_of_both_signs, _floats_in_range] if is_wide else [_floats_in_range]
    integer_samplers = [_small_integers, _integers_in_range, _unchanged]
    return [
        [sample(leaf, float_sampler, integer_sampler) for leaf in leaves]
        for float_sampler, integer_sampler in product(float_samplers, integer_samplers)
    ]


def _floats_in_range(example: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    low, high = map(float, example.where(is_ordinary(example), 0).aminmax())
    if low == high == 0:
        low, high = -1, 1
    elif low == high:
        low, high = sorted((low / 2, low * 1.5))
    return _like_example(example, low + (high - low) * torch.rand(example.shape, generator=generator))


def _floats_of_both_signs(example: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    root_mean_square = float(example.where(is_ordinary(example), 0).double().square().mean().sqrt())
    scale = 2 * (root_mean_square or 1)
    return _like_example(example, scale * torch.randn(example.shape, generator=generator))


def _like_example(example: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns the values with the example's strides, and with the huge elements that make it a mask."""
    return torch.empty_like(example).copy_(values.where(is_ordinary(example), example))


def _integers_in_range(example: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if example.dtype == torch.bool:
        return _integers(example, 0, 1, generator)
    low, high = map(int, example.aminmax())
    if low == high:
        low = min(low, 0)
    return _integers(example, low, high, generator)


def _small_integers(example: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Goes beyond an example that has a single value, since that value says nothing of the valid range."""
    has_single_value = example.dtype != torch.bool and example.min() == example.max()
    # A tensor of ones may be a mask, which must hold only zeros and ones.
    if has_single_value and (example.numel() == 1 or example.max() != 1):
        return _integers(example, 0, max(int(example.max()), _SMALL_INTEGER_MAX), generator)
    return _integers_in_range(example, generator)


def _integers(example: torch.Tensor, low: int, high: int, generator: torch.Generator) -> torch.Tensor:
    """Returns integers from `low` to `high`, or a permutation of an example whose elements all differ."""
    count = example.numel()
    if count > 1 and example.unique().numel() == count:
        # Distinct indices stay distinct, since it is undefined which of two writes to one place wins.
        values = example.flatten()[torch.randperm(count, generator=generator)].view_as(example)
    else:
        values = torch.randint(low, min(high, _MAX_RANDOM_INTEGER) + 1, example.shape, generator=generator)
    return torch.empty_like(example).copy_(values)


def _unchanged(example: torch.Tensor, _: torch.Generator) -> torch.Tensor:
    return example
