"""Fuses a convolution with the clamp or activation that follows it."""

import math
from typing import Any

import torch
from torch.fx import Node

from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.provenance import absorb, inherit
from ptekit.exir_ext.transforms.affine import ARITHMETIC, fold_into_convolution
from ptekit.exir_ext.transforms.sensitive_calls import sensitivity_of
from ptekit.exir_ext.transforms.transform import Transform

_library = torch.library.Library("ptekit", "FRAGMENT")
_library.define(
    "conv_with_clamp(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
    "SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups, "
    "float min, float max) -> Tensor"
)
_library.impl(
    "conv_with_clamp",
    lambda *args: aten.convolution.default(*args[:-2]).clamp(*args[-2:]),
    "CompositeExplicitAutograd",
)
conv_with_clamp = torch.ops.ptekit.conv_with_clamp.default

CONVOLUTIONS = (aten.convolution.default, aten.conv1d.default, aten.conv2d.default)
CLAMPS = (
    *(aten.relu.default, aten.relu6.default, aten.hardtanh.default),
    *(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default),
)


@Transform
def fuse_conv_with_clamp(editor: Editor) -> None:
    """Replaces a convolution and the relu, hardtanh or clamp after it by `ptekit::conv_with_clamp`.

    A constant scale or shift per channel between them is folded into the convolution first. No CPU kernel has
    the fused operator, so run this inside a partition, on a backend that lowers it.
    """
    for clamp in editor.calls(*CLAMPS):
        bounds = clamp_bounds(clamp)
        if bounds is None:
            continue
        # A fused clamp may drop a NaN, and a folded scale is rounded differently.
        if sensitivity_of(clamp).keeps_nans or sensitivity_of(first_input(clamp)):
            continue
        _fold_arithmetic_before(editor, clamp)
        conv = first_input(clamp)
        if not editor.is_call(conv, *CONVOLUTIONS) or len(conv.users) > 1:
            continue
        result = conv.meta["val"]
        is_batched = result.dim() == arguments(conv)["weight"].meta["val"].dim()
        if result.is_floating_point() and is_batched:
            fused = editor.call(clamp, conv_with_clamp, *convolution_arguments(conv), *bounds)
            inherit(fused, conv)
            absorb(fused, clamp)
            editor.replace(clamp, fused)


def _fold_arithmetic_before(editor: Editor, clamp: Node) -> None:
    steps = []
    node = first_input(clamp)
    while editor.is_call(node, *ARITHMETIC) and len(node.users) == 1:
        computed = [operand for operand in node.all_input_nodes if operand not in editor.constants]
        if len(computed) != 1:
            return
        steps.append(node)
        node = computed[0]
    if editor.is_call(node, *CONVOLUTIONS) and len(node.users) == 1:
        for step in reversed(steps):
            if not fold_into_convolution(editor, node, step):
                return


def convolution_arguments(node: Node) -> list[Any]:
    """Returns the arguments of the `aten.convolution` call that equals a call of one of CONVOLUTIONS."""
    args: dict[str, Any] = {"transposed": False, "output_padding": [0]} | arguments(node)
    spatial_rank = args["weight"].meta["val"].dim() - 2

    def per_axis(name: str) -> list[Any]:
        values = list(args[name])
        return values * spatial_rank if len(values) == 1 else values

    return [
        args["input"],
        args["weight"],
        args["bias"],
        per_axis("stride"),
        per_axis("padding"),
        per_axis("dilation"),
        args["transposed"],
        per_axis("output_padding"),
        args["groups"],
    ]


def clamp_bounds(node: Node) -> tuple[float, float] | None:
    """Returns the range to which one of CLAMPS clamps, or None unless both ends are fixed numbers."""
    if aten_op(node) is aten.relu.default:
        return 0.0, math.inf
    if aten_op(node) is aten.relu6.default:
        return 0.0, 6.0
    args = arguments(node)
    low = args.get("min", args.get("min_val"))
    high = args.get("max", args.get("max_val"))
    if low is None:
        low = -math.inf
    if high is None:
        high = math.inf
    if not all(isinstance(bound, int | float) and not math.isnan(bound) for bound in (low, high)):
        return None
    # If the bounds are crossed, PyTorch returns the upper one.
    return float(min(low, high)), float(high)
