"""Causal masks that a model keeps as buffers, and slices as if its queries were the last of its keys.

With a cache of fixed length, the queries are not the last, so a slice of such a mask has the wrong rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class _Band:
    """Takes the place of a mask under which a query sees its last `window` keys."""

    def __init__(self, window: int) -> None:
        self._window = window
        self.position: Any = None

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        """Returns as many rows and columns as `index` asks for, with the rows of the call's own tokens."""
        *_, rows, columns = index
        queries = torch.arange(rows.stop - rows.start, device=self.position.device) + self.position
        distances = queries[:, None] - torch.arange(columns.stop, device=self.position.device)
        return ((distances >= 0) & (distances < self._window))[None, None]


class StoredMasks:
    """Finds a model's causal masks, and replaces them in the model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._bands = []
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if window := _window_of(buffer):
                    self._bands.append(_Band(window))
                    delattr(module, name)
                    object.__setattr__(module, name, self._bands[-1])

    @contextmanager
    def at(self, position: Tensor) -> Iterator[None]:
        """Makes slices within the block give the rows of the tokens that start at `position`."""
        for band in self._bands:
            band.position = position
        try:
            yield
        finally:
            for band in self._bands:
                band.position = None


def _window_of(buffer: Tensor) -> int:
    """Returns the most keys that a query sees if a buffer is a causal mask, and otherwise 0."""
    length = buffer.shape[-1] if buffer.dim() else 0
    if buffer.dtype != torch.bool or buffer.shape != (1, 1, length, length):
        return 0
    window = int(buffer[0, 0, :, 0].sum())
    return window if buffer.equal(torch.ones_like(buffer).tril().triu(1 - window)) else 0
