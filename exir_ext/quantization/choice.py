"""Chooses the encoding of each weight."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.layers import Layer, LayerKind, routers_of
from ptekit.exir_ext.encodings.packed import BITS, padded_width, survives_in_fp16
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.quantization.recipe import Recipe

# A function that returns the encodings in which a backend can run a layer.
Encodings = Callable[[Layer], Container[str]]

_DEFAULT_GROUP = 32
# An embedding with less than this share of all the weights is not worth int4. Such a table, of positions or
# token types, adds the same error to every input.
_SMALL_TABLE_SHARE = 0.02


@dataclass(frozen=True)
class Use:
    """One layer's use of a float weight."""

    editor: Editor
    layer: Layer
    name: str
    # The weight, with the layer's output channels on the first axis.
    rows: torch.Tensor

    @property
    def identity(self) -> Hashable:
        """Returns a key that is equal for all the uses of a tied weight."""
        return self.rows.data_ptr(), self.rows.shape, self.rows.stride(), self.rows.dtype


@dataclass(frozen=True)
class Choice:
    """The encoding of one weight, and the size of the groups that share a scale, if not whole rows."""

    encoding: str
    group: int | None
    # Why the encoding is not the one that was asked for.
    note: str = ""


def may_run_in_int8(uses: Sequence[Use], recipe: Recipe, encodings: Encodings) -> bool:
    """Says whether the recipe lets a weight be int8: it asks for that, or for int4 where no kernel has it."""
    asked = _asked_encoding(uses, recipe)
    return asked == "int8" or (asked == "int4" and any(asked not in encodings(use.layer) for use in uses))


def choose(
    weights: Sequence[Sequence[Use]],
    recipe: Recipe,
    encodings: Encodings,
    in_int8: Container[Node] = (),
    prefers_fp16: Callable[[Layer], bool] = lambda _: False,
) -> list[Choice]:
    """Returns a choice for each weight. Each item of `weights` lists the uses of one weight.

    `in_int8` has the calls that run on int8 activations. Any other layer may prefer fp16 to int8.
    """
    total = sum(uses[0].rows.numel() for uses in weights)
    in_tables = sum(uses[0].rows.numel() for uses in weights if _is_only_an_embedding(uses))
    routers = routers_of(use.layer for uses in weights for use in uses)

    def group_for(uses: Sequence[Use]) -> int:
        if recipe.group_size:
            return recipe.group_size
        is_mostly_tables = total / 2 <= in_tables < total
        if not is_mostly_tables:
            return _DEFAULT_GROUP
        # An embedding loses far less accuracy than a matmul does, so scales are better spent on matmuls.
        return _DEFAULT_GROUP * 2 if _is_only_an_embedding(uses) else _DEFAULT_GROUP // 2

    def choice(uses: Sequence[Use]) -> Choice:
        listed = [recipe.listed_for(use.layer.call) for use in uses]
        asked = _asked_encoding(uses, recipe)
        if any(use.layer.call in in_int8 for use in uses):
            return Choice("int8", None, "" if asked == "int8" else "its layer runs on int8 activations")
        # A router is a tiny share of the weights, and its rounding would send tokens to other experts.
        if BITS[asked] < 16 and not any(listed) and any(use.layer.call in routers for use in uses):
            return _smallest_suitable(uses, "fp16", 0, encodings, "it chooses each token's experts")
        if BITS[asked] < 16 and not any(listed) and all(prefers_fp16(use.layer) for use in uses):
            return _smallest_suitable(
                uses, "fp16", 0, encodings, "its layer stays in floats, where fp16 is faster"
            )
        is_small = _is_only_an_embedding(uses) and uses[0].rows.numel() < _SMALL_TABLE_SHARE * total
        if asked == "int4" and is_small and not any(listed):
            return _smallest_suitable(uses, "int8", 0, encodings, "so small a table is not worth int4's loss")
        return _smallest_suitable(uses, asked, group_for(uses), encodings)

    return list(map(choice, weights))


def _asked_encoding(uses: Sequence[Use], recipe: Recipe) -> str:
    """Returns the widest encoding that is listed for any use of a weight, or else the recipe's scheme."""
    listed = filter(None, (recipe.listed_for(use.layer.call) for use in uses))
    return max(listed, key=BITS.__getitem__, default=recipe.scheme)


def _is_only_an_embedding(uses: Sequence[Use]) -> bool:
    return all(use.layer.kind is LayerKind.EMBEDDING for use in uses)


def _smallest_suitable(
    uses: Sequence[Use], least: str, group: int, encodings: Encodings, note: str = ""
) -> Choice:
    """Chooses the smallest encoding from `least` up that has kernels, saves space and holds the values."""
    rows = uses[0].rows
    width = rows[0].numel()
    fp16_row_bytes = 2 * width
    for encoding, bits in BITS.items():
        if not BITS[least] <= bits < 32:
            continue
        row_group = group if bits == 4 and group < width else None
        padded = padded_width(width, bits, row_group)
        scale_count = padded // (row_group or padded)
        row_bytes = padded * bits // 8 + scale_count * torch.float32.itemsize
        unsupported = [use.layer for use in uses if encoding not in encodings(use.layer)]
        if unsupported:
            note = f"no {encoding} kernel fits this {unsupported[0].kind.value}"
        elif bits < 16 and row_bytes > fp16_row_bytes:
            note = f"its rows are too short to gain from {encoding}"
        elif bits == 16 and not survives_in_fp16(rows):
            note = "the values of one of its channels are too small or too large for float16"
        else:
            return Choice(encoding, row_group, note)
    return Choice("float32", None, note)
