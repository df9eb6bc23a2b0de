"""A layer of transformers' KV cache that is long, and yet takes almost no memory."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer


class RepeatedRows(DynamicLayer):
    """Holds each distinct row once, with the row of each position. A reader gets the whole tensors."""

    def __init__(self, layer: DynamicLayer, positions: torch.Tensor) -> None:
        """Takes the rows that another layer has at these positions."""
        keys = layer.keys
        values = layer.values
        assert keys is not None and values is not None
        distinct, self._rows = positions.unique(return_inverse=True)
        self._keys = keys.index_select(-2, distinct)
        self._values = values.index_select(-2, distinct)
        self.device = self._keys.device
        self.is_initialized = True

    @property
    def keys(self) -> torch.Tensor:
        return self._keys.index_select(-2, self._rows)

    @property
    def values(self) -> torch.Tensor:
        return self._values.index_select(-2, self._rows)

    def get_seq_length(self) -> int:
        return len(self._rows)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        new_rows = torch.arange(key_states.shape[-2]) + self._keys.shape[-2]
        self._rows = torch.cat([self._rows, new_rows])
        self._keys = torch.cat([self._keys, key_states], -2)
        self._values = torch.cat([self._values, value_states], -2)
        return self.keys, self.values
