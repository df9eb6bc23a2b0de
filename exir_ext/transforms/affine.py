"""Represents arithmetic with a constant as a scale and a shift, which the layer before it can absorb.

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
    """The function `x * scale + shift`."""

    # Both are flat float64 tensors.
    scale: torch.Tensor
    shift: torch.Tensor

    @classmethod
    def of(cls, op: Any, constant: torch.Tensor, alpha: float, is_reversed: bool) -> Self | None:
        """Describes `op(x, constant)` or, if reversed, `op(constant, x)`, unless that is not affine."""
        values = constant.flatten().double()
        zero = torch.zeros(1, dtype=torch.float64)
        one = torch.ones(1, dtype=torch.float64)
        if op is aten.mul.Tensor:
            return cls(values, zero)
        if op is aten.div.Tensor:
            return None if is_reversed else cls(1 / values, zero)
        signed = -alpha if op is aten.sub.Tensor else alpha
        return cls(signed * one, values) if is_reversed else cls(one, signed * values)

    @property
    def is_scaling(self) -> bool:
        return self.scale.tolist() != [1]

    def bias_after(self, bias: torch.Tensor | None, channels: int) -> torch.Tensor | None:
        """Returns the bias of a layer that has absorbed this function, or None if it needs none."""
        if bias is None and not self.shift.any():
            return None
        return ((0 if bias is None else bias) * self.scale + self.shift).float().expand(channels)


def scale_outputs(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Scales each output channel of a float32 weight whose first axis is its outputs."""
    return weight * scale.float().view(-1, *[1] * (weight.dim() - 1))


@torch.no_grad()
def fold_into_convolution(editor: Editor, conv: Node, step: Node) -> bool:
    """Folds `step`, which is one of ARITHMETIC and the only user of `conv`, and says whether it could."""
    args = arguments(conv)
    weight = editor.constants.get(args["weight"])
    bias = editor.constants.get(args["bias"])
    has_computed_bias = args["bias"] is not None and bias is None
    if weight is None or has_computed_bias or args.get("transposed"):
        return False
    affine = _affine_per_channel(editor, conv, step, weight)
    if affine is None:
        return False
    folded = {"weight": scale_outputs(weight, affine.scale), "bias": affine.bias_after(bias, len(weight))}
    values = {name: value.contiguous() for name, value in folded.items() if value is not None}
    # An infinity in a weight would turn into NaN.
    if not all(value.sum().isfinite() for value in values.values()):
        return False
    constants = {name: editor.add_constant(value, f"{conv.name}_{name}") for name, value in values.items()}
    set_arguments(conv, **constants)
    absorb(conv, step)
    editor.replace(step, conv)
    return True


def _affine_per_channel(editor: Editor, conv: Node, step: Node, weight: torch.Tensor) -> Affine | None:
    """Returns `step` as a function of `conv`, if it is in float32 with one value or one per channel."""
    args = arguments(step)
    is_reversed = args["other"] is conv
    operand = args["self"] if is_reversed else args["other"]
    alpha = args.get("alpha", 1)
    if isinstance(operand, int | float):
        constant = torch.tensor(operand, dtype=torch.float64)
    elif operand in editor.constants:
        constant = editor.constants[operand]
    else:
        return None
    sizes = [1] * (weight.dim() - constant.dim()) + list(constant.shape)
    channels = sizes[1]
    if (
        len(sizes) > conv.meta["val"].dim()
        or channels not in (1, len(weight))
        or constant.numel() != channels
    ):
        return None
    if not isinstance(alpha, int | float) or {weight.dtype, step.meta["val"].dtype} != {torch.float32}:
        return None
    return Affine.of(aten_op(step), constant.float(), alpha, is_reversed)
