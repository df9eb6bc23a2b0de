"""Folds a constant scale or shift per channel into the linear layer or convolution before it."""

from dataclasses import replace

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Weight
from ptekit.backends.vulkan.kernels.matrix import LINEAR
from ptekit.backends.vulkan.kernels.movement import PERMUTE, VIEW
from ptekit.backends.vulkan.kernels.window import CONVOLUTION
from ptekit.backends.vulkan.passes.rewriting import Context, rewrite_calls
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.transforms.affine import ARITHMETIC, Affine, scale_outputs
from ptekit.exir_ext.verdict import Refusal, require

_OPERATORS = {str(op): op for op in ARITHMETIC}
_LAYERS = (LINEAR, CONVOLUTION)


def fold_arithmetic(graph: Graph, target: Target) -> None:
    def fold(context: Context, call: Call) -> list[Call]:
        require(graph.exact.isdisjoint(call.debug_handles), "it would be rounded otherwise")
        return _fold(context, call)

    rewrite_calls(graph, target, fold)


def _fold(context: Context, call: Call) -> list[Call]:
    require(call.name in _OPERATORS, "it is no arithmetic on tensors")
    left, right = call.args["left"], call.args["right"]
    is_reversed = isinstance(left, Weight)
    x, constant = (right, left) if is_reversed else (left, right)
    require(isinstance(constant, Weight), "it has no constant")
    last = context.sole_maker(x, *_LAYERS, PERMUTE, VIEW)
    layer = last if last.name in _LAYERS else context.sole_maker(last.args["x"], *_LAYERS)
    require(not layer.args.get("transposed"), "a transposed weight has its outputs second")
    channels, axis = layer.args["weight"].shape[0], _channel_axis(layer, last)
    count = torch.Size(constant.shape).numel()
    is_per_channel = axis is not None and count == constant.size(axis) == channels
    require(constant.rank <= x.rank and (is_per_channel or count == 1), "it varies along other axes")
    affine = Affine.of(_OPERATORS[call.name], constant.read(), call.args.get("alpha", 1), is_reversed)
    if affine is None:
        raise Refusal("it is not affine")
    require(
        not (affine.is_scaling and context.is_tied(layer.args["weight"])), "its weight would be stored twice"
    )

    args = layer.args | _weights_after(affine, layer.args["weight"], layer.args["bias"])
    if last is layer:
        return [context.call(layer.name, args, [layer, call], call.results[0])]
    folded = context.call(layer.name, args, [layer, call], replace(last.args["x"]))
    return [folded, context.call(last.name, last.args | {"x": folded.results[0]}, [last], call.results[0])]


def _weights_after(affine: Affine, weight: Weight, bias: Weight | None) -> dict[str, Weight | None]:
    if weight.dtype == torch.float16:
        raise Refusal("a weight that is stored in float16 would be rounded again")
    if affine.is_scaling:
        weight = Weight.derive(scale_outputs, weight, Weight.of(affine.scale))
    shifted = affine.bias_after(None if bias is None else bias.read(), channels=weight.shape[0])
    is_finite = all(each is None or each.sum().isfinite() for each in (weight.read(), shifted))
    require(is_finite, "an infinity would turn into NaN")
    return {
        "weight": weight,
        "bias": None if shifted is None else Weight.of(shifted, bias.name if bias else ""),
    }


def _channel_axis(layer: Call, last: Call) -> int | None:
    """Where a layer's output channels are, counted from the end, in the result of `last`."""
    axis = -1 if layer.name == LINEAR else -3
    if last.name == PERMUTE:
        axes = last.args["axes"]
        return axes.index(len(axes) + axis) - len(axes)
    before, after = (call.tensor_results[0].shape[axis:] for call in (layer, last))
    return axis if before == after else None
