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
    """A convolution and the relu, hardtanh or clamp after it become `ptekit::conv_with_clamp`.

    A constant scale or shift per channel between them is folded into the convolution first.
    No CPU kernel has that operator, so run this inside a partition, on a backend that lowers it.
    """
    for clamp in editor.calls(*CLAMPS):
        if (bounds := clamp_bounds(clamp)) is None:
            continue
        # A fused clamp may drop a NaN, and a folded scale is rounded otherwise.
        if sensitivity_of(clamp).keeps_nans or sensitivity_of(first_input(clamp)):
            continue
        _fold_arithmetic_before(editor, clamp)
        conv = first_input(clamp)
        if not editor.is_call(conv, *CONVOLUTIONS) or len(conv.users) > 1:
            continue
        args, result = convolution_arguments(conv), conv.meta["val"]
        if result.is_floating_point() and result.dim() == args[1].meta["val"].dim():
            fused = editor.call(clamp, conv_with_clamp, *args, *bounds)
            inherit(fused, conv)
            absorb(fused, clamp)
            editor.replace(clamp, fused)


def _fold_arithmetic_before(editor: Editor, clamp: Node) -> None:
    steps, node = [], first_input(clamp)
    while editor.is_call(node, *ARITHMETIC) and len(node.users) == 1:
        computed = [read for read in node.all_input_nodes if read not in editor.constants]
        if len(computed) != 1:
            return
        steps.append(node)
        node = computed[0]
    if editor.is_call(node, *CONVOLUTIONS) and len(node.users) == 1:
        for step in reversed(steps):
            if not fold_into_convolution(editor, node, step):
                return


def convolution_arguments(node: Node) -> list[Any]:
    """The arguments of `aten.convolution` that mean the same as this call of one of CONVOLUTIONS."""
    args: dict[str, Any] = {"transposed": False, "output_padding": [0]} | arguments(node)
    spatial_rank = args["weight"].meta["val"].dim() - 2

    def per_axis(name: str) -> list[Any]:
        values = list(args[name])
        return values * spatial_rank if len(values) == 1 else values

    return [
        *(args["input"], args["weight"], args["bias"]),
        *(per_axis("stride"), per_axis("padding"), per_axis("dilation")),
        *(args["transposed"], per_axis("output_padding"), args["groups"]),
    ]


def clamp_bounds(node: Node) -> tuple[float, float] | None:
    """The range that one of CLAMPS keeps, or None unless both ends are fixed numbers."""
    args = arguments(node)
    low, high = {aten.relu.default: (0, None), aten.relu6.default: (0, 6)}.get(
        aten_op(node), (args.get("min", args.get("min_val")), args.get("max", args.get("max_val")))
    )
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not all(isinstance(bound, int | float) and not math.isnan(bound) for bound in (low, high)):
        return None
    # With crossed bounds, PyTorch returns the upper one.
    return float(min(low, high)), float(high)
