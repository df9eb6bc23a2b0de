"""Which encoding each weight gets."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.exir_ext.encodings.layers import Layer, LayerKind
from ptekit.exir_ext.encodings.packed import BITS, padded_width, survives_in_half
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.quantization.recipe import Recipe

# The encodings for which a backend has a kernel for this layer.
Encodings = Callable[[Layer], Container[str]]

_USUAL_GROUP = 32
# Of all the weights. Such a table, of positions or token types, adds the same error to every input.
_SMALL_TABLE = 0.02


@dataclass(frozen=True)
class Use:
    editor: Editor
    layer: Layer
    name: str
    # With the layer's outputs first.
    rows: torch.Tensor

    @property
    def identity(self) -> Any:
        """Equal for the uses of a tied weight."""
        return self.rows.data_ptr(), self.rows.shape, self.rows.stride(), self.rows.dtype


@dataclass(frozen=True)
class Choice:
    encoding: str
    group: int | None
    # Why it is not the encoding that was asked for.
    note: str


def choose(weights: Sequence[Sequence[Use]], recipe: Recipe, encodings: Encodings) -> list[Choice]:
    """Each of `weights` is the uses of one."""
    total = sum(uses[0].rows.numel() for uses in weights)
    in_tables = sum(uses[0].rows.numel() for uses in weights if _is_only_looked_up(uses))

    def group_for(uses: Sequence[Use]) -> int:
        if recipe.group_size or not total / 2 <= in_tables < total:
            return recipe.group_size or _USUAL_GROUP
        # A table loses far less than a product does, so its scales are better spent on those.
        return _USUAL_GROUP * 2 if _is_only_looked_up(uses) else _USUAL_GROUP // 2

    def choice(uses: Sequence[Use]) -> Choice:
        listed = [recipe.listed_for(use.layer.call) for use in uses]
        asked = max(filter(None, listed), key=BITS.__getitem__, default=recipe.scheme)
        is_small = _is_only_looked_up(uses) and uses[0].rows.numel() < _SMALL_TABLE * total
        if asked == "int4" and is_small and not any(listed):
            return _first_that_suits(uses, "int8", 0, encodings, "so small a table is not worth int4's loss")
        return _first_that_suits(uses, asked, group_for(uses), encodings)

    return list(map(choice, weights))


def _is_only_looked_up(uses: Sequence[Use]) -> bool:
    return all(use.layer.kind is LayerKind.TABLE for use in uses)


def _first_that_suits(
    uses: Sequence[Use], least: str, group: int, encodings: Encodings, note: str = ""
) -> Choice:
    rows = uses[0].rows
    width = rows[0].numel()
    for encoding, bits in BITS.items():
        if not BITS[least] <= bits < 32:
            continue
        own_group = group if bits == 4 and group < width else None
        padded = padded_width(width, bits, own_group)
        if lacking := [use.layer.kind.value for use in uses if encoding not in encodings(use.layer)]:
            note = f"no {encoding} kernel fits this {lacking[0]}"
        elif bits < 16 and padded * bits // 8 + 4 * (padded // (own_group or padded)) > 2 * width:
            note = f"its rows are too short to gain from {encoding}"
        elif bits == 16 and not survives_in_half(rows):
            note = "the values of one of its channels are too small or too large for float16"
        else:
            return Choice(encoding, own_group, note)
    return Choice("float32", None, note)
