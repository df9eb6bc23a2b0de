"""Decomposes the padding of a long or dynamic last axis into slices, with no index for each element."""

import torch
from torch import Tensor

from ptekit.exir_ext.forms.table import decomposes

aten = torch.ops.aten

# Up to this length, PyTorch's decomposition is as good: one gather by a small table.
_LONGEST_GATHERED = 1024


@decomposes(aten.pad.default)
def _pad_signal(x: Tensor, amounts: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    before, after = amounts
    assert mode != "constant" and all(isinstance(amount, int) and amount >= 0 for amount in amounts)
    assert not isinstance(x.shape[-1], int) or x.shape[-1] > _LONGEST_GATHERED
    if mode == "reflect":
        left = x[..., 1 : before + 1].flip(-1) if before else None
        right = x[..., -after - 1 : -1].flip(-1) if after else None
    elif mode == "circular":
        left = x[..., -before:] if before else None
        right = x[..., :after] if after else None
    else:
        left = x[..., :1].expand(*x.shape[:-1], before) if before else None
        right = x[..., -1:].expand(*x.shape[:-1], after) if after else None
    return torch.cat([part for part in (left, x, right) if part is not None], -1)
