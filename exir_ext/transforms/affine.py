"""Arithmetic with a constant, as something that the layer before it can absorb.

(x·w + b) * s + t = x·(w * s) + (b * s + t), for s and t with one value, or one per output channel.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, set_arguments
from ptekit.exir_ext.graph.provenance import absorb

ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


@dataclass(frozen=True)
class Affine:
    # Flat, and in float64.
    scale: torch.Tensor
    shift: torch.Tensor

    @classmethod
    def of(cls, op: Any, constant: torch.Tensor, alpha: float, is_reversed: bool) -> Self | None:
        """`op(x, constant)` or, reversed, `op(constant, x)`. None if that is not affine in x."""
        values, one = constant.flatten().double(), torch.ones(1).double()
        if op is aten.mul.Tensor:
            return cls(values, 0 * one)
        if op is aten.div.Tensor:
            return None if is_reversed else cls(1 / values, 0 * one)
        signed = -alpha if op is aten.sub.Tensor else alpha
        return cls(signed * one, values) if is_reversed else cls(one, signed * values)

    @property
    def is_scaling(self) -> bool:
        return self.scale.tolist() != [1]

    def bias_after(self, bias: torch.Tensor | None, channels: int) -> torch.Tensor | None:
        if bias is None and not self.shift.any():
            return None
        return ((0 if bias is None else bias) * self.scale + self.shift).float().expand(channels)


def scale_outputs(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """For a float32 weight whose first axis is its outputs."""
    return weight * scale.float().view(-1, *[1] * (weight.dim() - 1))


@torch.no_grad()
def fold_into_convolution(editor: Editor, conv: Node, step: Node) -> bool:
    """Replaces `step`, which is the sole reader of `conv` and one of ARITHMETIC, if that is exact."""
    args, terms = arguments(conv), arguments(step)
    is_reversed = terms["other"] is conv
    term, alpha = terms["self" if is_reversed else "other"], terms.get("alpha", 1)
    constant = (
        torch.tensor(term, dtype=torch.float64)
        if isinstance(term, int | float)
        else editor.constants.get(term)
    )
    weight, bias = editor.constants.get(args["weight"]), editor.constants.get(args["bias"])
    if (
        constant is None
        or weight is None
        or (bias is None) != (args["bias"] is None)
        or args.get("transposed")
    ):
        return False
    # One value, or one per channel.
    sizes = [1] * (weight.dim() - constant.dim()) + list(constant.shape)
    if (
        len(sizes) > conv.meta["val"].dim()
        or sizes[1] not in (1, len(weight))
        or constant.numel() != sizes[1]
    ):
        return False
    if not isinstance(alpha, int | float) or {weight.dtype, step.meta["val"].dtype} != {torch.float32}:
        return False
    if (affine := Affine.of(aten_op(step), constant.float(), alpha, is_reversed)) is None:
        return False
    folded = {"weight": scale_outputs(weight, affine.scale), "bias": affine.bias_after(bias, len(weight))}
    values = {name: value.contiguous() for name, value in folded.items() if value is not None}
    # An infinity would turn into NaN.
    if not all(value.sum().isfinite() for value in values.values()):
        return False
    set_arguments(
        conv, **{name: editor.add_constant(value, f"{conv.name}_{name}") for name, value in values.items()}
    )
    absorb(conv, step)
    editor.replace(step, conv)
    return True
