"""Further columns that a row carries to the decoder, for a model that treats an image's rows unlike text.

The runner passes the decoder nothing but rows and their position, and does not look into the rows. So the
vision encoder appends what the decoder must know of each. A token's row has zeros there.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.verdict import require

# Rows stay a whole number of texels wide.
_MULTIPLE = 4


@dataclass(frozen=True)
class Columns:
    """The columns of one model. They are, in this order and only if the model needs them:

    - For rotary positions on several axes, how far each axis is behind the row's place in the sequence.
    - With those, how many positions the rows after this one are behind, on top of any earlier image's.
    - For attention in both directions, how many of the image's rows are left, with this one.
    """

    # The values for an image, with a row for each of its rows.
    of_image: torch.Tensor
    # The number of axes of a position, or 0 if a position is the place in the sequence.
    axes: int = 0
    looks_ahead: bool = False
    # The model's inputs that tell an image's tokens from text, each with its value for text and for an image.
    token_types: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return self.of_image.shape[1]

    def after_image(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([rows, self.of_image[None]], -1) if self.count else rows

    def after_text(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(rows, (0, self.count)) if self.count else rows

    def embeddings(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[..., : -self.count] if self.count else rows

    def lags(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns how far each row is behind its place, by axis and row."""
        return self._values(rows)[:, : self.axes].T

    def later_lag(self, rows: torch.Tensor) -> torch.Tensor:
        return self._values(rows)[:, self.axes]

    def rows_left(self, rows: torch.Tensor) -> torch.Tensor:
        return self._values(rows)[:, self.axes + 1 if self.axes else 0]

    def _values(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[0, :, -self.count :].round().long()


def find_columns(inputs: Mapping[str, Any], given: Mapping[str, Any], span: slice) -> Columns:
    """Finds the columns from a model's `inputs` with one image, and from those `given` to its decoder."""
    count = span.stop - span.start
    columns: list[torch.Tensor] = []
    positions = given.get("position_ids")
    axes = len(positions) if positions is not None and positions.dim() == 3 else 0
    if positions is not None and axes:
        lags = torch.arange(positions.shape[2]) - positions[:, 0]
        lag_after = lags[0, -1]
        require(
            not lags[:, : span.start].any() and bool((lags[:, span.stop :] == lag_after).all()),
            "its positions have several axes, which differ for text too",
        )
        require(bool((lags == lags.round()).all()), "an image's positions are not integers")
        columns += [*lags[:, span], torch.nn.functional.pad(lag_after[None], (count - 1, 0))]
    looks_ahead = _looks_ahead(given.get("attention_mask"), span)
    if looks_ahead:
        columns.append(torch.arange(count, 0, -1))
    of_image = torch.zeros(count, -(-len(columns) // _MULTIPLE) * _MULTIPLE)
    for number, column in enumerate(columns):
        of_image[:, number] = column
    tokens = inputs["input_ids"]
    token_types = {
        name: (int(value[0, -1]), int(value[0, span.start]))
        for name, value in inputs.items()
        if name != "input_ids" and torch.is_tensor(value) and value.shape == tokens.shape
    }
    return Columns(of_image, axes, looks_ahead, token_types)


def _looks_ahead(masks: Any, span: slice) -> bool:
    """Says whether an image's rows see its later rows. It refuses masks that show any other later row."""
    looks_ahead = False
    for mask in tree_leaves(masks):
        if not (torch.is_tensor(mask) and mask.dim() == 4):
            continue
        is_visible = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0
        ahead = is_visible.triu(1)
        looks_ahead |= bool(ahead[span, span].any())
        ahead[span, span] = False
        require(
            not ahead.any(),
            "its attention goes both ways over the whole prompt, and the runner gives it one part at a time",
        )
    return looks_ahead
