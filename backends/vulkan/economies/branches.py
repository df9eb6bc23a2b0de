"""Merges layers that read one tensor, and parts a layer that reads several."""

from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.economies.editor import Draft, Replacements, editing
from ptekit.backends.vulkan.economies.layers import LAYERS, are_alike, channel_axis, is_dense, picked, stacked
from ptekit.backends.vulkan.ir import Call, Graph, Operand, Weight
from ptekit.backends.vulkan.kernels.matrix import LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT
from ptekit.backends.vulkan.kernels.window import CLAMPED_CONVOLUTION, CONVOLUTION
from ptekit.backends.vulkan.ops.arithmetic import add
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.verdict import require

_ADD, _CLAMP = "aten.add.Tensor", "aten.clamp.default"


def merge_branches(graph: Graph, target: Target) -> None:
    rewrites = {CAT: _side_by_side, _ADD: _summed, _CLAMP: _clamped, **dict.fromkeys(LAYERS, _part_by_part)}
    with editing(graph, target) as editor:
        for call in editor.calls(*rewrites):
            editor.attempt(partial(rewrites[call.name], call))


def _side_by_side(cat: Call, draft: Draft) -> Replacements:
    layers = [draft.editor.sole_maker(part, *LAYERS) for part in cat.args["parts"]]
    require(are_alike(layers) and cat.args["axis"] == channel_axis(layers[0]), "they are no siblings")
    require(all(map(draft.editor.own_weight, layers)), "a weight is tied")
    return {cat.tensor_results[0]: draft.like(*layers, **stacked(layers))}


def _summed(total: Call, draft: Draft) -> Replacements:
    """The smaller window must lie in the middle of the larger, as a 1x1 does in a padded 3x3."""
    pair = [draft.editor.sole_maker(total.args[side], LINEAR, CONVOLUTION) for side in ("left", "right")]
    small, large = sorted(pair, key=lambda layer: layer.args["weight"].shape)
    inner, outer = map(draft.editor.own_weight, (small, large))
    same = [name for name in large.args if name not in ("weight", "bias", "padding")]
    require(small.name == large.name and total.args["alpha"] == 1, "they differ")
    require(all(small.args[name] == large.args[name] for name in same), "they differ")
    require(inner.shape[:2] == outer.shape[:2] and inner.dtype == outer.dtype == torch.float32, "they differ")
    margins = [
        wide - narrow
        for narrow, wide in zip(*(each.args.get("padding", ()) for each in (small, large)), strict=True)
    ]
    grown = tuple(size + 2 * margin for size, margin in zip(inner.shape[2:], margins, strict=True))
    require(grown == outer.shape[2:] and min(margins, default=0) >= 0, "the windows are not centred")
    require(not any(margins) or large.args["dilation"] == [1, 1], "the windows are not centred")
    sides = [margin for margin in reversed(margins) for _ in range(2)]
    biases = [layer.args["bias"] for layer in pair if layer.args["bias"]]
    merged = draft.like(
        large,
        small,
        total,
        weight=Weight.derive(lambda one, other: one + F.pad(other, sides), outer, inner),
        bias=Weight.derive(torch.add, *biases) if len(biases) == 2 else next(iter(biases), None),
    )
    return {total.tensor_results[0]: merged}


def _clamped(clamp: Call, draft: Draft) -> Replacements:
    """After a merge, since `fuse_conv_with_clamp` has seen to the others."""
    layer = draft.editor.sole_maker(clamp.args["x"], CONVOLUTION)
    draft.works_for(layer, clamp)
    bounds = (float(clamp.args[name]) for name in ("low", "high"))
    return {clamp.tensor_results[0]: draft.call(CLAMPED_CONVOLUTION, *layer.args.values(), *bounds)}


def _part_by_part(layer: Call, draft: Draft) -> Replacements:
    """A layer on joined tensors is a sum of layers, which pays if it has few outputs."""
    cat = draft.editor.sole_maker(layer.args["x"], CAT)
    require(is_dense(layer) and cat.args["axis"] == (axis := channel_axis(layer)), "it is joined otherwise")
    weight, parts = draft.editor.own_weight(layer), cat.args["parts"]
    args = {name: arg for name, arg in layer.args.items() if name not in ("low", "high")}
    draft.works_for(layer, cat)
    total: Operand | None = None
    for part, end in zip(parts, accumulate(part.shape[axis] for part in parts), strict=True):
        own = {"x": part, "weight": picked(weight, 1, range(end - part.shape[axis], end))}
        name = LINEAR if layer.name == LINEAR else CONVOLUTION
        term = draft.call(name, *(args | own | ({"bias": None} if total else {})).values())
        total = add(draft, total, term) if total else term
    if layer.name == CLAMPED_CONVOLUTION:
        total = draft.call(_CLAMP, total, layer.args["low"], layer.args["high"])
    return {layer.tensor_results[0]: total} if total else {}
