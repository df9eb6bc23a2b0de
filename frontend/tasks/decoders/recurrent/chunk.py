"""What a recurrent layer is given beside its own arguments: its state, and masks over the call's tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


class Masks:
    """Matrices of ones and zeros, with a row and a column for each token of a call. Layers share them.

    `levels` is as `mask_levels` makes it, for at least as many tokens.
    """

    def __init__(self, levels: Tensor, length: int) -> None:
        self._levels = levels
        self._length = length
        # A call has at most two to the power of this many tokens.
        self.doublings = (len(levels) - 2).bit_length()

    @cached_property
    def identity(self) -> Tensor:
        return self._cut(self._levels == 0)

    @cached_property
    def causal(self) -> Tensor:
        """Marks each token itself and those before it."""
        return self._cut(self._levels >= 0)

    @cached_property
    def earlier(self) -> Tensor:
        """Marks the tokens before each."""
        return self._cut(self._levels > 0)

    @cached_property
    def corners(self) -> list[Tensor]:
        """Marks the lower left quarter of each diagonal block of 2 tokens, then of 4, and so on."""
        return [self._cut(self._levels == level) for level in range(1, self.doublings + 1)]

    def _cut(self, is_marked: Tensor) -> Tensor:
        return is_marked.float()[: self._length, : self._length]


def mask_levels(length: int) -> Tensor:
    """Numbers each pair of tokens by the smallest aligned block that holds both, which has 2^level tokens.

    A pair above the diagonal gets -1. There is a spare row and column, since tracing would assume that a
    slice is never the whole.
    """
    tokens = range(length + 1)
    rows = [[(row ^ column).bit_length() if column <= row else -1 for column in tokens] for row in tokens]
    return torch.tensor(rows, dtype=torch.float32)


@dataclass(frozen=True)
class Chunk:
    """One call of one layer."""

    # Returns the layer's float32 state of this shape, which is zero at the start of a text.
    read_state: Callable[..., Tensor]
    write_state: Callable[[Tensor], None]
    masks: Masks
