"""Folds batch norms into convolutions."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.layers import FORWARD_CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, set_arguments, used_results
from ptekit.exir_ext.graph.provenance import absorb
from ptekit.exir_ext.transforms.transform import Transform

BATCH_NORMS = (
    aten.batch_norm.default,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit_no_training.default,
)


@Transform
def fold_batch_norm(editor: Editor) -> None:
    """Folds a batch norm with fixed statistics into the convolution before it.

    With s = weight / sqrt(var + eps) per output channel,
    (conv(x, w) + b - mean) * s + bias = conv(x, w * s) + ((b - mean) * s + bias).
    """
    for norm in editor.calls(*BATCH_NORMS):
        conv = arguments(norm)["input"]
        is_convolution = editor.is_call(conv, *FORWARD_CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)
        if is_convolution and _can_fold(editor, conv, norm):
            _fold(editor, conv, norm)


def scale_and_shift(
    statistics: Sequence[torch.Tensor | None], eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a batch norm as the float64 terms of `x * scale + shift`.

    `statistics` has its weight, bias, mean and variance. The weight and the bias may be None.
    """
    weight, bias, mean, var = statistics
    assert mean is not None and var is not None
    scale = (1 if weight is None else weight.double()) / (var.double() + eps).sqrt()
    return scale, (0 if bias is None else bias.double()) - mean.double() * scale


def _can_fold(editor: Editor, conv: Node, norm: Node) -> bool:
    conv_args = arguments(conv)
    norm_args = arguments(norm)
    required = (conv_args["weight"], norm_args["running_mean"], norm_args["running_var"])
    optional = (conv_args["bias"], norm_args["weight"], norm_args["bias"])
    return (
        not norm_args.get("training")
        and len(conv.users) == 1
        and (aten_op(norm) is aten.batch_norm.default or used_results(norm) == {0})
        and all(weight in editor.constants for weight in required)
        and all(weight is None or weight in editor.constants for weight in optional)
        # Without a batch dimension, the norm's channels are not the convolution's.
        and conv.meta["val"].dim() == conv_args["weight"].meta["val"].dim()
    )


@torch.no_grad()
def _fold(editor: Editor, conv: Node, norm: Node) -> None:
    conv_args = arguments(conv)
    norm_args = arguments(norm)
    statistics = [
        editor.constants.get(norm_args[name]) for name in ("weight", "bias", "running_mean", "running_var")
    ]
    scale, shift = scale_and_shift(statistics, norm_args["eps"])
    weight = editor.constants[conv_args["weight"]]
    bias = editor.constants.get(conv_args["bias"])
    if bias is not None:
        shift = shift + bias.double() * scale

    factors = scale[:, None]
    if conv_args.get("transposed") or aten_op(conv) in TRANSPOSED_CONVOLUTIONS:
        # The weight is (inputs, outputs per group, ...): each input's row takes its group's factors.
        groups = conv_args["groups"]
        factors = scale.view(groups, -1).repeat_interleave(weight.shape[0] // groups, dim=0)
    factors = factors.view(*factors.shape, *[1] * (weight.dim() - 2))
    scaled = weight * factors.to(torch.promote_types(weight.dtype, torch.float32))
    if weight.dtype != scaled.dtype and not scaled.to(weight.dtype).isfinite().all():
        return

    set_arguments(
        conv,
        weight=editor.add_constant(scaled.to(weight.dtype), f"{conv.name}_weight"),
        bias=editor.add_constant(shift.to(weight.dtype), f"{conv.name}_bias"),
    )
    absorb(conv, norm)
    results = [norm] if aten_op(norm) is aten.batch_norm.default else list(norm.users)
    for result in sorted(results, key=lambda result: bool(result.users)):
        editor.replace(result, conv)
