"""Attends a head at a time. That halves the copies around it, and keeps only one head's scores."""

import math
from functools import partial

from ptekit.backends.vulkan.economies.editor import Draft, Editor, Replacements, editing
from ptekit.backends.vulkan.economies.layers import are_alike, picked, stacked
from ptekit.backends.vulkan.ir import Call, Graph, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels.matrix import ATTENTION, LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT, PERMUTE, SPLIT, VIEW
from ptekit.backends.vulkan.ops.movement import view, with_rank
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.verdict import Refusal, require

_HEADS_FIRST = [0, 2, 1, 3]
_WHERE = "aten.where.self"


def attend_by_head(graph: Graph, target: Target) -> None:
    with editing(graph, target) as editor:
        for call in editor.calls(ATTENTION):
            editor.attempt(partial(_with_its_scale, call))
        for call in editor.calls(VIEW):
            editor.attempt(partial(_by_head, call))


def _with_its_scale(attention: Call, draft: Draft) -> Replacements:
    """Some models scale their queries themselves."""
    step = draft.editor.sole_maker(attention.args["query"], "aten.mul.Tensor", "aten.div.Tensor")
    query, factor = step.args.values()
    require(
        isinstance(factor, Weight) and not factor.rank and 0 < (number := float(factor.read())) < math.inf,
        "it is no plain scale",
    )
    scale = attention.args["scale"] * (number if step.name == "aten.mul.Tensor" else 1 / number)
    return {attention.tensor_results[0]: draft.like(attention, step, query=query, scale=scale)}


def _by_head(merge: Call, draft: Draft) -> Replacements:
    """`merge` is the view that puts the heads side by side again."""
    editor = draft.editor
    attended = _before_swap(editor, merge.args["x"])
    last = editor.sole_maker(attended, ATTENTION, _WHERE)
    # It zeroes the rows that a mask hides wholly.
    guard = last if last.name == _WHERE else None
    attention = editor.sole_maker(guard.args["left"], ATTENTION) if guard else last
    batch, heads, _, size = attended.bounds
    require(batch == 1 < heads, "a linear layer on four axes takes one matrix")
    require(
        not guard or all(guard.args[name].size(-3) == 1 for name in ("condition", "right")),
        "it differs by head",
    )
    layers = [_projection(editor, attention.args[name]) for name in ("query", "key", "value")]
    require(all(layer.args["weight"].shape[0] == heads * size for layer in layers), "a row holds other heads")
    require(all(math.prod(layer.args["x"].shape[:-2]) == 1 for layer in layers), "its rows are in batches")

    by_layer: dict[Call, list[Tensor]] = {}
    for layer in layers:
        if layer not in by_layer:
            siblings = [each for each in layers if are_alike([layer, each]) and not editor.is_tied(each)]
            siblings = siblings if layer in siblings else [layer]
            draft.works_for(*siblings)
            rows = with_rank(draft, layer.args["x"], 4)
            projected = draft.like(*siblings, x=rows, **stacked(siblings) if siblings[1:] else {})
            parts = draft.call_for_all(SPLIT, projected, [size] * heads * len(siblings), 3)
            by_layer |= {each: parts[at * heads : (at + 1) * heads] for at, each in enumerate(siblings)}

    results: list[Operand] = []
    for head, (query, key, value) in enumerate(zip(*(by_layer[layer] for layer in layers), strict=True)):
        bias = _of_head(attention.args["bias"], head)
        result = draft.like(attention, query=query, key=key, value=value, bias=bias)
        results.append(draft.like(guard, left=result) if guard else result)
    draft.works_for(merge)
    return {merge.tensor_results[0]: view(draft, draft.call(CAT, results, 3), merge.tensor_results[0].shape)}


def _before_swap(editor: Editor, x: Operand) -> Tensor:
    swap = editor.sole_maker(x, PERMUTE)
    require(swap.args["axes"] == _HEADS_FIRST, "it is another permute")
    return swap.args["x"]


def _projection(editor: Editor, heads: Operand) -> Call:
    return editor.sole_maker(editor.sole_maker(_before_swap(editor, heads), VIEW).args["x"], LINEAR)


def _of_head(bias: Operand | None, head: int) -> Operand | None:
    if bias is None or bias.shape[1] == 1:
        return bias
    if not isinstance(bias, Weight):
        raise Refusal("each head's mask would have to be copied")
    return picked(bias, 1, [head])
