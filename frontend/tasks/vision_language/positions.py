"""Rotary positions on several axes, where an image's rows have a row and a column of their own."""

import inspect
from copy import deepcopy
from typing import Any

import torch

from ptekit.exir_ext.verdict import require


class AxisTables(torch.nn.Module):
    """Replaces a module that computes cosines and sines with tables, whose columns each follow one axis."""

    def __init__(self, rotary: torch.nn.Module, axes: int, context: int) -> None:
        super().__init__()

        def tables_at(positions: torch.Tensor) -> torch.Tensor:
            cos, sin = deepcopy(rotary)(torch.empty(0), positions[:, None])
            return torch.cat([cos[0], sin[0]], -1)

        table = tables_at(torch.arange(context).expand(axes, -1))
        # A column's sine is 0 unless the column's own axis has moved.
        _, sines = tables_at(torch.eye(axes, dtype=torch.int64)).chunk(2, -1)
        follows = sines != 0
        require(bool((follows.sum(0) == 1).all()), "a rotary angle follows several axes of its positions")
        self.register_buffer("table", table)
        self.register_buffer("follows", follows.repeat(1, 2)[:, None].float())

    def forward(self, _: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        follows = self.get_buffer("follows")
        positions = position_ids.expand(len(follows), 1, -1)
        table = self.get_buffer("table")
        rows = sum(table.index_select(0, positions[axis, 0]) * mask for axis, mask in enumerate(follows))
        return torch.as_tensor(rows)[None].chunk(2, -1)


@torch.no_grad()
def tabulate_axes(model: Any, axes: int, context: int) -> None:
    """Puts `AxisTables` in the place of each rotary embedding of the model's decoder."""
    decoder = model.get_decoder()
    for path, module in list(decoder.named_modules()):
        if list(inspect.signature(module.forward).parameters)[1:] == ["position_ids"]:
            decoder.set_submodule(path, AxisTables(module, axes, context))
