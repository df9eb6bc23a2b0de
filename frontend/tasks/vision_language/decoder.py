"""The language model as one method with a KV cache, which takes rows of embeddings and their position."""

import math
from typing import Any

import torch

from ptekit.exir_ext.verdict import require
from ptekit.frontend.tasks.decoders.attention import use_attention
from ptekit.frontend.tasks.decoders.generator import Generator
from ptekit.frontend.tasks.decoders.references import last_logits
from ptekit.frontend.tasks.vision_language.columns import Columns
from ptekit.frontend.tasks.vision_language.positions import tabulate_axes


class TextDecoder(Generator):
    """Returns the logits after the last of the rows, and keeps their keys and values."""

    def __init__(self, model: Any, context: int, columns: Columns) -> None:
        if columns.axes:
            tabulate_axes(model, columns.axes, context)
        # During a call in which rows may see later ones, this has the last position that each sees.
        self._last_seen: torch.Tensor | None = None
        super().__init__(model, context)
        self._columns = columns
        self._context = context
        if columns.axes:
            # Like the KV cache, this has an entry for each row, so a rewind forgets a later image.
            self.register_buffer("later_lags", torch.zeros(context))
        if columns.looks_ahead:
            has_bias = any(layer.bias is not None for layer in self.layers)
            require(not has_bias, "its attention goes both ways over an image, and has a position bias")

    def forward(self, embeddings: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        columns = self._columns
        places = torch.arange(embeddings.shape[1]) + position
        inputs = {"position_ids": self._positions(embeddings, places)} if columns.axes else {}
        if columns.looks_ahead:
            self._last_seen = places + (columns.rows_left(embeddings) - 1).clamp(min=0)
        try:
            return self.logits(columns.embeddings(embeddings), position, **inputs)
        finally:
            self._last_seen = None

    def clear(self) -> None:
        super().clear()
        if self._columns.axes:
            self.get_buffer("later_lags").zero_()

    def _positions(self, rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Returns the rows' rotary positions, by axis, batch and row."""
        later_lags = self.get_buffer("later_lags")
        later_lags.index_copy_(0, places, self._columns.later_lag(rows).float())
        is_earlier = torch.arange(self._context) < places[:, None]
        lag = torch.where(is_earlier, later_lags, 0).sum(-1).long()
        return (places - lag - self._columns.lags(rows)).clamp(0, self._context - 1)[:, None]

    def _attend(
        self,
        number: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        start: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Where rows see later ones, it attends to the whole cache under a mask, as `attend` is causal."""
        if self._last_seen is None:
            return super()._attend(number, query, key, value, start, sinks)
        require(sinks is None, "its attention goes both ways over an image, and has sinks")
        layer = self.layers[number]
        places = torch.arange(query.shape[2]) + start
        keys = self.get_buffer(f"keys_{number}").index_copy_(1, places, key.transpose(1, 2))
        values = self.get_buffer(f"values_{number}").index_copy_(1, places, value.transpose(1, 2))
        all_places = torch.arange(self._context)
        is_visible = all_places <= self._last_seen[:, None]
        if layer.window:
            is_visible = is_visible & (all_places > places[:, None] - layer.window)

        # The queries that share a head of keys become more rows of that head.
        _, heads, count, head_size = query.shape
        key_heads = layer.key_shape[0]
        grouped = (query * layer.scale).reshape(key_heads, -1, head_size)
        scores = (grouped @ keys[0].permute(1, 2, 0)).view(heads, count, self._context)
        if layer.cap:
            scores = (scores / layer.cap).tanh() * layer.cap
        probabilities = scores.masked_fill(~is_visible, -math.inf).softmax(-1)
        attended = probabilities.view(key_heads, -1, self._context) @ values[0].transpose(0, 1)
        return attended.view(1, heads, count, layer.value_shape[1]).transpose(1, 2).contiguous()


class UncachedRows(torch.nn.Module):
    """Takes a TextDecoder's calls, and runs the model itself on all the rows so far."""

    def __init__(self, model: Any, columns: Columns) -> None:
        super().__init__()
        self.model = model
        self.rows: list[torch.Tensor] = []
        self._columns = columns
        # The other implementations leave out soft-capping.
        use_attention(model, "eager")

    def forward(self, embeddings: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        self.rows = [*self.rows[: int(position)], *embeddings[0]]
        rows = torch.stack(self.rows)[None]
        columns = self._columns
        inputs: dict[str, Any] = {}
        if columns.axes:
            later_lag = columns.later_lag(rows)
            places = torch.arange(len(self.rows)) - (later_lag.cumsum(0) - later_lag)
            inputs["position_ids"] = (places - columns.lags(rows))[:, None]
        if columns.looks_ahead:
            is_image = columns.rows_left(rows)[None] > 0
            for name, (of_text, of_image) in columns.token_types.items():
                inputs[name] = torch.where(is_image, of_image, of_text)
        return last_logits(self.model, columns.embeddings(rows), **inputs)
