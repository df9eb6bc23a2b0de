"""Counts a decoder's tokens in its own state, so that several methods can check the order of their calls."""

import torch


class TokenCounter(torch.nn.Module):
    """Holds the position after the last call's tokens, if that call came in order.

    The file compares the count with the call's end afterwards, and fails the call if they differ. A call past
    a gap has written only rows that hold nothing yet, so the count stands. State that cannot rewind has been
    spoilt by then, so the count falls to 0, from where only a new text may start.
    """

    filled: torch.Tensor

    def __init__(self, *, can_rewind: bool) -> None:
        super().__init__()
        self._can_rewind = can_rewind
        self.register_buffer("filled", torch.zeros(1, dtype=torch.int64))

    def forward(self, position: torch.Tensor, count: int) -> None:
        end = position + count
        if self._can_rewind:
            self.filled.copy_(torch.where(position <= self.filled, end, self.filled))
        else:
            self.filled.copy_(torch.where((position == 0) | (position == self.filled), end, 0))
