"""The part of a random method that is about sizes, hidden state, large integers and indices.

It reads three more inputs. `grid` has as many rows as `rows`, and a second dynamic axis. `ids` indexes a
table, and `wide` holds token ids or times in milliseconds.
"""

from collections import deque
from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import nn

# The upper bound of the second axis of `grid`.
MAX_WIDTH = 7
TABLE_ROWS = 10

# In these templates, {k} is a small integer and {f} is a 3x4 float tensor.
_SIGNED_ARITHMETIC = [
    "F.pad(grid, (0, -width % {k}))",
    "F.pad(grid, (0, 0, (width - count) % {k}, 0))",
    "grid * ((count - 2 * {k}) // {k})",
    "grid * ((width - count) // -{k})",
    "grid + count % -{k}",
    "grid.roll(count - width, 1)",
    "grid + (torch.arange(width) - count) // {k}",
    "grid + (torch.arange(width) - count) % {k}",
]
_ON_BOTH_AXES = [
    "grid @ grid.T",
    "grid.flatten().cumsum(0)",
    "grid.T.softmax(1)",
    "(grid[:, None] * grid[None]).sum(0)",
    "grid.mean(1, keepdim=True) * rows",
]
_BRANCHES = [
    "grid * 2 if count * width < 3 * {k} else grid + 1",
    "grid * 1e-4 if count < 4 and width < {k} else grid * 2e-4",
]
# Each entry is a statement that changes state outside any buffer, and a result that reads that state.
_HIDDEN_STATE = [
    ("self.hidden = self.hidden * 0.5 + {f}", "self.hidden + 1"),
    ("self.recent.append({f} + 1)", "sum(self.recent)"),
    ('self.memory["old"], self.memory["new"] = self.memory["new"], {f} * 2', 'self.memory["old"] - 1'),
    ('self.made = getattr(self, "made", torch.zeros(3, 4)) + {f}', "self.made * 2"),
    ("self.steps += 1", "{f} / self.steps"),
]
_ON_TOKENS = [
    "(wide[:-1] * 50257 + wide[1:]) % 1000",
    "wide * wide",
    "(wide - 2**40) // 1000",
    "wide.cumsum(0) * 100000",
    "self.table(wide * wide % 10)",
]
_ON_TIMES = ["wide.float() / 1000", "wide - wide[0]", "wide % 86400000", "wide.max()", "wide > wide.flip(0)"]
_INDEXING = ["{f}[ids % 3]", "{f}.T[ids // 3 - 2]", "grid[:, ids - ids]", "self.table(9 - ids)"]


class Extras:
    """Statements (`lines`) and returned expressions (`results`) to append to a random method.

    Only a module that ptekit traces may have hidden state, or a branch on its sizes.
    """

    def __init__(self, seed: str, floats: Sequence[str], *, is_traced_by_us: bool) -> None:
        """Draws the extras. `floats` names the 3x4 tensors that the rest of the method defines."""
        rng = Random(seed)

        def filled(template: str) -> str:
            return template.format(k=rng.randint(2, 5), f=rng.choice(floats))

        self._has_times = rng.random() < 0.4
        self.has_branch = is_traced_by_us and rng.random() < 0.08
        self.lines = ["grid, ids, wide = extra", "count, width = grid.shape"]
        self.results = ["torch.cat([rows, grid], 1)", "self.table(ids)"]
        kinds = [_SIGNED_ARITHMETIC, _ON_BOTH_AXES, _ON_TIMES if self._has_times else _ON_TOKENS, _INDEXING]
        for templates in kinds:
            if rng.random() < 0.6:
                self.results.append(filled(rng.choice(templates)))
        if self.has_branch:
            self.results.append(filled(rng.choice(_BRANCHES)))
        if is_traced_by_us and rng.random() < 0.5:
            statement, result = map(filled, rng.choice(_HIDDEN_STATE))
            self.lines.append(statement)
            self.results.append(result)

    def inputs(self, rng: Random, count: int, width: int) -> tuple[torch.Tensor, ...]:
        """Returns `grid`, of shape (count, width), `ids` and `wide`."""
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        start = 1_767_000_000_000 if self._has_times else 0
        return (
            torch.randn(count, width, generator=generator),
            torch.randint(TABLE_ROWS, (3,), generator=generator),
            start + torch.randint(50257, (4,), generator=generator),
        )


def add_attributes(model: Any) -> None:
    """Gives a model the table and the hidden state that the templates refer to."""
    model.table = nn.Embedding.from_pretrained(torch.arange(2.0 * TABLE_ROWS).view(-1, 2).sin())
    model.hidden = torch.ones(3, 4)
    model.recent = deque(maxlen=2)
    model.steps = 0
    model.memory = {"old": torch.zeros(3, 4), "new": torch.ones(3, 4)}
