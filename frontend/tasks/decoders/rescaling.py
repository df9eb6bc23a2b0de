"""Learns rotary angles that change with the length of the text, as in transformers' `dynamic` and `longrope`.

All the tokens of a call turn at the frequencies for the length at its end, and are scaled alike.
"""

from bisect import bisect_left
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptekit.exir_ext.decoder_operators import rotary_rows
from ptekit.exir_ext.verdict import require

# At this position each angle is so small that it equals its sine.
_TINY_POSITION = 2.0**-20
_CHECKED_TOKENS = 4


class Waves:
    """A copy of a model's rotary embedding, which may remember its longest text.

    `settings` are the positional and keyword arguments that follow the positions.
    """

    def __init__(self, module: torch.nn.Module, settings: tuple[Any, Any]) -> None:
        self._module = deepcopy(module)
        self._args, self._kwargs = settings

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the cosines and the sines, with a row for each position."""
        cos, sin = self._module(torch.empty(0), positions[None], *self._args, **self._kwargs)
        return cos[0], sin[0]

    def measure(self, length: int) -> Tensor:
        """Returns the scale and then the frequencies, for a text of this length."""
        cos, sin = self.at(torch.tensor([0, _TINY_POSITION, length - 1]))
        measured = sin[1] / cos[0] / _TINY_POSITION
        # The scale has cost a last digit, which a late position would multiply. A buffer may still have it.
        for buffer in self._module.buffers(recurse=False):
            is_same = torch.isclose(measured[:, None], buffer.float().flatten(), rtol=2**-22, atol=0)
            if is_same.any(1).all():
                measured = buffer.float().flatten()[is_same.int().argmax(1)]
                break
        return torch.cat([cos[0, :1], measured])


class Rescaling(NamedTuple):
    # Each has a row for each position, which holds for a call that ends there.
    frequencies: Tensor
    scales: Tensor
    # The longest text that has the first row.
    beyond: int


def learn_rescaling(fresh_copy: Callable[[], Waves], context: int) -> Rescaling:
    """Measures a rotary embedding at each length."""
    first = fresh_copy().measure(1)
    last = fresh_copy().measure(context)
    beyond = bisect_left(range(1, context + 1), True, key=lambda n: not fresh_copy().measure(n).equal(first))
    rows = [first] * beyond
    growing = fresh_copy()
    while len(rows) < context and not rows[-1].equal(last):
        rows.append(growing.measure(len(rows) + 1))
    rows += [last] * (context - len(rows))
    table = torch.stack(rows)
    rescaling = Rescaling(table[:, 1:], table[:, :1], beyond)
    for end in (beyond, (beyond + context + 1) // 2, context):
        require(
            _agrees(rescaling, fresh_copy(), end),
            f"its rotary angles change in an unknown way beyond {beyond} tokens, so give a context of "
            f"{beyond} or less",
        )
    return rescaling


def _agrees(rescaling: Rescaling, waves: Waves, end: int) -> bool:
    """Says whether the tables give the model's own rows for a call that ends at `end`."""
    start = max(end - _CHECKED_TOKENS, 0)
    actual = torch.stack(rotary_rows(rescaling.frequencies, torch.tensor([start]), end - start))
    expected = torch.stack(waves.at(torch.arange(start, end)))
    # An angle is rounded to float32, and is at most its position.
    tolerance = 4 * end * torch.finfo(torch.float32).eps
    return torch.allclose(actual * rescaling.scales[end - 1], expected, rtol=0, atol=tolerance)
