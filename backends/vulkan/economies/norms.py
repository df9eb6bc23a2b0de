"""Folds a constant scale and shift per channel, such as a batch norm, into the layer after it."""

from functools import partial

import torch

from ptekit.backends.vulkan.economies.editor import Draft, Editor, Replacements, editing
from ptekit.backends.vulkan.economies.layers import LAYERS, channel_axis, is_by_channel, is_dense
from ptekit.backends.vulkan.ir import Call, Graph, Weight
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.transforms.affine import ARITHMETIC, Affine
from ptekit.exir_ext.verdict import Refusal, require

_OPERATORS = {str(op): op for op in ARITHMETIC}
# A larger shift would have to cancel against the layer's sums, and take their digits with it.
_LARGEST_SHIFT = 8
# Beyond it, or below its inverse, a scaled weight could leave float32's range.
_LARGEST_SCALE = 2.0**30


def fold_norms_forwards(graph: Graph, target: Target) -> None:
    with editing(graph, target) as editor:
        for call in editor.calls(*LAYERS):
            editor.attempt(partial(_fold, call))


def _fold(layer: Call, draft: Draft) -> Replacements:
    x, steps = layer.args["x"], list[Call]()
    whole = Affine(torch.ones(1).double(), torch.zeros(1).double())
    best = None
    while found := _step_before(draft.editor, x, channel_axis(layer) - x.rank):
        step, x, affine = found
        steps.append(step)
        whole = Affine(whole.scale * affine.scale, whole.scale * affine.shift + whole.shift)
        if _is_exact(layer, whole):
            best = (x, whole, list(steps))
    if best is None:
        raise Refusal("nothing before it can be folded")
    x, whole, steps = best
    weight, bias = draft.editor.own_weight(layer), layer.args["bias"]
    require(weight.dtype == torch.float32, "a weight that is stored in float16 would be rounded again")
    require(is_dense(layer) or is_by_channel(layer), "its inputs are in groups")
    along_inputs = [-1 if axis == is_dense(layer) else 1 for axis in range(weight.rank)]
    scale, shift = (each.float().view(along_inputs) for each in (whole.scale, whole.shift))
    if shift.any():
        gained = (weight.read() * shift).flatten(1).sum(1, dtype=torch.float64)
        require(gained.isfinite().all(), "an infinity would turn into NaN")
        bias = Weight.of((gained + (bias.read() if bias else 0)).float(), bias.name if bias else "")
    weight = Weight.derive(torch.mul, weight, Weight.of(scale)) if whole.is_scaling else weight
    return {layer.tensor_results[0]: draft.like(layer, *steps, x=x, weight=weight, bias=bias)}


def _is_exact(layer: Call, affine: Affine) -> bool:
    """A convolution pads with zeros after the shift, which a bias cannot tell from the rest."""
    most, sizes = 0 if any(layer.args.get("padding", ())) else _LARGEST_SHIFT, affine.scale.abs()
    is_moderate = (sizes < _LARGEST_SCALE) & ((sizes > 1 / _LARGEST_SCALE) | (sizes == 0))
    return bool(affine.shift.abs().max() <= most and is_moderate.all())


def _step_before(editor: Editor, result: object, axis: int) -> tuple[Call, object, Affine] | None:
    """The arithmetic with a constant that made a tensor, its other operand, and what it does."""
    try:
        step = editor.sole_maker(result, *_OPERATORS)
    except Refusal:
        return None
    is_reversed = isinstance(step.args["left"], Weight)
    x, constant = (step.args[side] for side in (("right", "left") if is_reversed else ("left", "right")))
    if not isinstance(constant, Weight) or isinstance(x, Weight) or x.shape != step.tensor_results[0].shape:
        return None
    if torch.Size(constant.shape).numel() != constant.size(axis):
        return None
    affine = Affine.of(_OPERATORS[step.name], constant.read(), step.args.get("alpha", 1), is_reversed)
    return (step, x, affine) if affine else None
